"""Posts alert events to a webhook."""

import base64
import http.client
import urllib.request
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from headcount.live.outbox import DeliveryError, EventRejectedError
from headcount.live.urls import SecretUrl
from headcount.schemas.alerts import AlertEvent

_TIMEOUT_SECONDS = 10


class WebhookSender:
    """Uses urllib, because requests and httpx log each URL, and a webhook's path is often its secret."""

    def __init__(self, url: SecretUrl) -> None:
        self._url = url
        parts = urlsplit(url.value)
        self._request_url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "headcount"}
        if url.credentials:
            self._headers["Authorization"] = f"Basic {base64.b64encode(':'.join(url.credentials).encode()).decode()}"
        self._opener = urllib.request.build_opener(_NoRedirectHandler)

    def send_event(self, event: AlertEvent) -> None:
        headers = self._headers | {"Idempotency-Key": event.id}
        request = urllib.request.Request(self._request_url, event.model_dump_json().encode(), headers)
        try:
            self._opener.open(request, timeout=_TIMEOUT_SECONDS).close()
        except HTTPError as error:
            error.close()
            error_type = DeliveryError if error.code in (429, 502, 503, 504) else EventRejectedError
            raise error_type(f"the webhook {self._url} responded with status {error.code}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, URLError) else error
            reason = getattr(cause, "strerror", None) or type(cause).__name__
            raise DeliveryError(f"the webhook {self._url}: {reason}") from None


class _NoRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Following a redirect would drop the body, and contact a host that the user did not name."""

    def redirect_request(self, *arguments: object, **keywords: object) -> None:
        return None
