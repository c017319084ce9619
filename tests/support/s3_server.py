"""moto's S3 on loopback, behind a layer that counts what it sends, and has faults on request."""

import io
import logging
import re
import socket
import threading
from urllib.parse import parse_qs

KEY_ID, SECRET = "AKIAEXAMPLEKEY123456", "example/SecretThatMustNotLeak"
_DENIED = f"<Error><Code>InvalidAccessKeyId</Code><Message>{KEY_ID} {SECRET}</Message></Error>".encode()
_NOT_IMPLEMENTED = b"<Error><Code>NotImplemented</Code><Message>If-None-Match</Message></Error>"


class S3:
    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.log = []  # "METHOD path", and the bytes of the file that were sent
        # Takes "METHOD path", or "GET /bucket?prefix".
        # May wait, and may return 403, "drop", or "cut" for half of the answer.
        self.fault = lambda request: None
        self.has_conditional_writes = True
        self.env = dict(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{self._server.server_port}", AWS_ACCESS_KEY_ID=KEY_ID,
            AWS_SECRET_ACCESS_KEY=SECRET, AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE="/dev/null", AWS_SHARED_CREDENTIALS_FILE="/dev/null",
        )  # fmt: skip
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def _serve(self, request, start):
        line = f"{request['REQUEST_METHOD']} {request['PATH_INFO']}"
        line += "".join(f"?{prefix}" for prefix in parse_qs(request["QUERY_STRING"]).get("prefix", ()))
        # The body is read first, so that a request which a fault holds back arrives even if its sender is killed.
        if request.get("CONTENT_LENGTH"):
            request["wsgi.input"] = io.BytesIO(request["wsgi.input"].read(int(request["CONTENT_LENGTH"])))
        elif request.get("wsgi.input_terminated"):
            request["wsgi.input"] = io.BytesIO(request["wsgi.input"].read())
        fault, sent = self.fault(line), range(0)
        if fault == 403:
            start("403 Forbidden", [("Content-Length", str(len(_DENIED)))])
            yield _DENIED
            return
        if "HTTP_IF_NONE_MATCH" in request and not self.has_conditional_writes:
            start("501 Not Implemented", [("Content-Length", str(len(_NOT_IMPLEMENTED)))])
            yield _NOT_IMPLEMENTED
            return
        if fault != "drop":
            body = b"".join(self._moto(request, start))
            first = re.match(r"bytes=(\d+)", request.get("HTTP_RANGE", "bytes=0"))[1]
            sent = range(int(first), int(first) + len(body)) if line.startswith("GET") else sent
            self.log.append((line, sent))
            yield body[: len(body) // 2] if fault == "cut" else body
        if fault:
            request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    def _objects(self):
        from moto.s3.models import s3_backends

        return s3_backends["123456789012"]["aws"]

    def create(self, bucket):
        self._objects().create_bucket(bucket, "us-east-1")
        return f"s3://{bucket}"

    def write(self, url, data):
        self._objects().put_object(*url.removeprefix("s3://").split("/", 1), data)

    def put(self, folder, url):
        for path in folder.rglob("*"):
            if path.is_file():
                self.write(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url

    def files(self, url):
        bucket, prefix = url.removeprefix("s3://").split("/", 1)
        keys = self._objects().get_bucket(bucket).keys
        return {key[len(prefix) + 1 :]: keys[key].value for key in list(keys) if key.startswith(f"{prefix}/")}

    def requests(self, pattern):
        return [line for line, _ in self.log if re.search(pattern, line)]
