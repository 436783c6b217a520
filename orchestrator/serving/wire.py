"""OpenAI's wire formats: request bodies, server-sent events and the shape of an error."""

from pydantic_core import from_json, to_json

from orchestrator.serving.protocol import Json, Piece

END_OF_STREAM = b"data: [DONE]\n\n"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """A refusal or failure, as the client will see it."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(status, message, param, code, retry_after_s)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.retry_after_s = retry_after_s

    @property
    def body(self) -> Json:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(self.status, usual)
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def piece(self) -> Piece:
        return Piece(to_json(self.body), status=self.status)


def cannot_resume(reason: str) -> ApiError:
    message = f"The replica was lost, and the stream cannot be resumed: {reason}. Send it again."
    return ApiError(502, message, code="replica_lost")


def event(payload: Json) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


def parse_body(body: bytes) -> Json:
    """Also refuses NaN, lone surrogates and nesting past 200 levels, which engines choke on."""
    try:
        parsed = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, 'The request body must be a JSON object, like {"model": ...}.')
    return parsed
