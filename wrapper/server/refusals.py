"""Errors in OpenAI's form."""

from typing import Any

from fastapi.responses import JSONResponse


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, code: str, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry_after = status, code, param, retry_after

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self).encode(errors="replace").decode()  # It may quote half of a character.
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        # Unless told, clients repeat any 5xx twice, and a request that has failed would fail again.
        retry = {"x-should-retry": "false"} if self.retry_after is None else {"Retry-After": str(self.retry_after)}
        return JSONResponse(self.body(), self.status, retry)


def invalid(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, message, "invalid_value", param)


def unexpected(error: Exception) -> Refusal:
    """Its own words are for the operator. They may say anything of this machine."""
    return Refusal(500, f"The server has failed with {type(error).__name__}. Its log has the cause.", "server_error")
