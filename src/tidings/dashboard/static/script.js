// Progressive enhancement only: every page works without this script.

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

const localTimeFormat = new Intl.DateTimeFormat(undefined, {
  month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});

function localizeTimes(root) {
  for (const time of queryAll("time", root)) time.textContent = localTimeFormat.format(new Date(time.dateTime));
}

async function copyText(button) {
  const source = document.getElementById(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(source); // the Clipboard API requires HTTPS
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

const FOCUSABLE = "a, button, input:not([type=hidden]), select, summary";
// Health and history lag behind an action, and behind the result that a page waited for.
const TRAILING_POLL_COUNT = 10;

function replaceRegion(region, latestRegion) {
  const openStates = queryAll("details", region).map((details) => details.open);
  queryAll("details", latestRegion).forEach((details, index) => (details.open = openStates[index] ?? details.open));
  if (latestRegion.isEqualNode(region)) return;
  const focusIndex = queryAll(FOCUSABLE, region).indexOf(document.activeElement);
  // The element itself stays, so that a screen reader announces the change of a `role="status"` region.
  region.className = latestRegion.className;
  region.replaceChildren(...latestRegion.childNodes);
  queryAll(FOCUSABLE, region)[focusIndex]?.focus({ preventScroll: true });
}

// While the latest version of the page has a `data-poll="<seconds>"` element, refresh each `data-live` region.
async function pollLiveRegions() {
  let marker = document.querySelector("[data-poll]");
  const query = new URLSearchParams(location.search);
  const followsAction = (query.has("awaited") || query.has("done")) && document.querySelector("[data-live]");
  let remainingCount = marker || followsAction ? TRAILING_POLL_COUNT : 0;
  while (remainingCount > 0) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * (marker?.dataset.poll || 1)));
    if (document.hidden) continue;
    const response = await fetch(location.href).catch(() => null);
    if (!response || response.status === 429 || response.status >= 500) continue;
    if (!response.ok) return;
    const latestDocument = new DOMParser().parseFromString(await response.text(), "text/html");
    marker = latestDocument.querySelector("[data-poll]");
    remainingCount = marker ? TRAILING_POLL_COUNT : remainingCount - 1;
    localizeTimes(latestDocument);
    for (const region of queryAll("[data-live]")) {
      const latestRegion = latestDocument.getElementById(region.id);
      if (latestRegion) replaceRegion(region, latestRegion);
    }
  }
}

async function showPreview(button) {
  const region = document.getElementById("preview");
  button.disabled = true;
  try {
    const body = new URLSearchParams(new FormData(button.form));
    const response = await fetch(button.dataset.preview, { method: "POST", body });
    const result = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("preview-result");
    localizeTimes(result); // throws if the response is an error page, which has no result
    region.replaceChildren(result);
  } catch {
    region.textContent = "The preview could not be loaded. Check that you are still signed in, then try again.";
  }
  button.disabled = false;
  button.focus();
}

addEventListener("click", ({ target }) => {
  if (target.matches("[data-preview]")) showPreview(target);
  for (const menu of queryAll(".menu[open]")) menu.open = menu.contains(target);
  if (target.matches("[data-copy]")) copyText(target);
});

addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.matches("[data-filter]")) event.preventDefault();
  if (event.key !== "Escape") return;
  for (const menu of queryAll(".menu[open]")) {
    menu.open = false;
    menu.querySelector("summary").focus();
  }
});

addEventListener("input", ({ target }) => {
  if (!target.matches("[data-filter]")) return;
  const text = target.value.trim().toLowerCase();
  for (const label of queryAll("label", target.parentElement)) {
    label.hidden = !label.textContent.toLowerCase().includes(text);
  }
});

// A second click would replace the page that shows the secret with an error page.
addEventListener("submit", ({ target, submitter }) => {
  if (target.method !== "post" || !submitter) return;
  submitter.disabled = true;
  setTimeout(() => (submitter.disabled = false), 10000);
});

localizeTimes(document);
for (const button of queryAll("[data-preview]")) button.hidden = false;

// A `datetime-local` field has no time zone. Submit the offset that the browser's zone has at that time.
for (const label of queryAll("[data-time-zone]")) label.textContent = localTimeFormat.resolvedOptions().timeZone;
addEventListener("submit", ({ target }) => {
  for (const offset of queryAll("[data-offset-of]", target)) {
    offset.value = -new Date(target.elements[offset.dataset.offsetOf].value).getTimezoneOffset() || 0;
  }
});

// Make a reload of the page that shows a secret open its endpoint instead of resubmitting the form.
for (const secret of queryAll("[data-address]")) history.replaceState(null, "", secret.dataset.address);

const fieldError = document.getElementById("field-error");
const invalidControl = fieldError?.closest(".field").querySelector("input, select, textarea");
invalidControl?.setAttribute("aria-invalid", "true");
invalidControl?.setAttribute("aria-errormessage", fieldError.id);
invalidControl?.focus();

pollLiveRegions();
