"""A stand-in for a schema registry: the part of Confluent's REST API that serializers and sources use."""

import base64
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

from tidings.local.ports import LOOPBACK


class MockSchemaRegistry:
    """Serves from a thread while it is entered. `login` is a user and a password; `ca` turns TLS on."""

    def __init__(self, login=None, ca=None):
        self.schemas = []  # a schema's id is its index plus 1
        self.subjects = {}  # the id of each version
        self.requested_paths = []  # of GET requests
        self.forced_response = None  # a status and a JSON body, for every request
        self.supports_guids = True
        self._login = login
        self._server = ThreadingHTTPServer((LOOPBACK, 0), _Handler)
        self._server.registry = self
        if ca:
            self._server.socket = ca.create_server_context().wrap_socket(
                self._server.socket, server_side=True
            )
        user_info = ":".join(quote(part, safe="") for part in login) + "@" if login else ""
        self.url = f"http{'s' if ca else ''}://{user_info}{LOOPBACK}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def register_schema(self, subject, schema, schema_type="AVRO", references=()):
        """Returns the schema's prefix: the magic byte and its id."""
        document = {"schema": schema if isinstance(schema, str) else json.dumps(schema)}
        if schema_type != "AVRO":
            document["schemaType"] = schema_type
        if references:
            document["references"] = list(references)
        if document not in self.schemas:
            self.schemas.append(document)
        schema_id, versions = self.schemas.index(document) + 1, self.subjects.setdefault(subject, [])
        if schema_id not in versions:
            versions.append(schema_id)
        return schema_id.to_bytes(5)

    def handle_request(self, method, path, authorization, body):
        if method == "GET":
            self.requested_paths.append(path)
        if self.forced_response:
            return self.forced_response
        if (
            self._login
            and authorization != "Basic " + base64.b64encode(":".join(self._login).encode()).decode()
        ):
            return 401, {"error_code": 401}
        match method, *map(unquote, path.strip("/").split("/")):
            case "GET", "schemas", "types":
                return 200, ["AVRO", "JSON", "PROTOBUF"]
            case "GET", "schemas", "ids", text, *rest if re.fullmatch(r"\d+", text) and int(text) < 2**31:
                return self._describe_id(int(text), lists_versions=rest == ["versions"])
            case "GET", "schemas", "guids", guid if self.supports_guids:
                ids = {_derive_guid(index + 1): index + 1 for index in range(len(self.schemas))}
                return self._describe_id(ids.get(guid, 0))
            case "GET", "subjects", subject, "versions", version:
                versions = self.subjects.get(subject, [])
                number = len(versions) if version == "latest" else int(version)
                if not 0 < number <= len(versions):
                    return 404, {"error_code": 40402}
                return 200, self._describe_version(subject, versions[number - 1])
            case "POST", "subjects", subject, *_:
                request = json.loads(body)
                prefix = self.register_schema(
                    subject, request["schema"], request.get("schemaType", "AVRO"), request.get("references")
                )
                return 200, self._describe_version(subject, int.from_bytes(prefix))
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}

    def _describe_id(self, schema_id, lists_versions=False):
        if not 0 < schema_id <= len(self.schemas):
            return 404, {"error_code": 40403}
        if not lists_versions:
            return 200, self.schemas[schema_id - 1]
        return 200, [
            {"subject": subject, "version": ids.index(schema_id) + 1}
            for subject, ids in self.subjects.items()
            if schema_id in ids
        ]

    def _describe_version(self, subject, schema_id):
        version = self.subjects[subject].index(schema_id) + 1
        identity = {"subject": subject, "version": version, "id": schema_id, "guid": _derive_guid(schema_id)}
        return self.schemas[schema_id - 1] | identity


def _derive_guid(schema_id):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(schema_id)))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, document = self.server.registry.handle_request(
            self.command, urlsplit(self.path).path, self.headers.get("Authorization"), body
        )
        response = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass
