"""The container's health check. TLS can be configured in several ways, so this tries both HTTP and HTTPS."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

port = int(os.environ.get("CROSSCAM_PORT") or 8000)
# The certificate is for the public host name rather than for 127.0.0.1, and the request contains no secret.
unverified_context = ssl.create_default_context()
unverified_context.check_hostname = False
unverified_context.verify_mode = ssl.CERT_NONE

for connection in (
    HTTPConnection("127.0.0.1", port, timeout=10),
    HTTPSConnection("127.0.0.1", port, timeout=10, context=unverified_context),
):
    try:
        connection.request("GET", "/health")
        sys.exit(connection.getresponse().status != 200)
    except (OSError, HTTPException) as error:
        last_error = error
sys.exit(f"No answer on port {port}: {last_error}")
