-- wrk's script: one message a request, round-robin over the tenants, each message with a new id.
-- The argument is a file with one line for each tenant: its API key, a tab, and its message with `%d` in the id.

local headers, templates, count = {}, {}, 0

function init(arguments)
  for line in io.lines(arguments[1]) do
    local key, template = line:match("(.-)\t(.*)")
    headers[#headers + 1] = "POST " .. wrk.path .. " HTTP/1.1\r\nHost: " .. wrk.headers["Host"]
      .. "\r\nAuthorization: Bearer " .. key .. "\r\nContent-Type: application/json\r\nContent-Length: "
    templates[#templates + 1] = template
  end
end

function request()
  local index = count % #templates + 1
  local body = templates[index]:format(count)
  count = count + 1
  return headers[index] .. #body .. "\r\n\r\n" .. body
end

function done(summary)
  local errors = summary.errors
  local failed = errors.status + errors.connect + errors.read + errors.write
  io.write(string.format("%d %d\n", summary.requests - errors.status, failed))
end
