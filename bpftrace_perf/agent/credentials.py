"""The HTTP server's access token and TLS certificate."""

import hmac
import os
import stat
from base64 import b64decode
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from bpftrace_perf.agent.settings import Settings, get_state_directory
from bpftrace_perf.errors import ProfilerError, UsageError
from bpftrace_perf.util.atomic_write import write_atomically

if TYPE_CHECKING:
    import ssl

MAX_TOKEN_BYTES = 4096  # in base64 it still fits in server.MAX_REQUEST_BYTES
_TOKEN_FILE_NAME = "token"


class Credentials(NamedTuple):
    token: bytes | None = None  # None with --no-auth
    tls_context: ssl.SSLContext | None = None

    def is_authorized(self, authorization_header: str) -> bool:
        """Accept the token as a Bearer token, or as the Basic password of any user name."""
        if self.token is None:
            return True
        scheme, _, value = authorization_header.encode("latin-1").strip().partition(b" ")
        value = value.strip()
        if scheme.lower() == b"basic":
            try:
                value = b64decode(value).partition(b":")[2]
            except ValueError:
                return False
        return scheme.lower() in (b"basic", b"bearer") and hmac.compare_digest(value, self.token)


def get_token_path(settings: Settings) -> str | None:
    if settings.no_auth:
        return None
    return settings.token_file or os.path.join(settings.dir or get_state_directory(), _TOKEN_FILE_NAME)


def load_credentials(settings: Settings) -> Credentials:
    """Also creates the default token file, if it is needed and does not exist."""
    tls_context, token_path = _load_tls_context(settings), get_token_path(settings)
    if token_path and not settings.token_file:
        _ensure_private_token_file(token_path)
    return Credentials(_read_token(token_path) if token_path else None, tls_context)


def validate_credential_files(settings: Settings) -> None:
    """Read the files that `settings` names, and create none."""
    _load_tls_context(settings)
    if settings.token_file:
        _read_token(settings.token_file)


def _ensure_private_token_file(path: str) -> None:
    hint = "Name another with --token-file, or use --no-auth."
    try:
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            with write_atomically(path, 0o600) as file:
                file.write(os.urandom(32).hex().encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        status = os.lstat(path)
    except OSError as error:
        raise ProfilerError(f"cannot create the token file {path}: {error.strerror}. {hint}") from None
    # In a shared directory, another user may have created the file first.
    if not stat.S_ISREG(status.st_mode) or status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o027:
        raise ProfilerError(
            f"the token file {path} is not a regular file that is private to this user. "
            f"Delete it to get a new token. {hint}"
        )


def _read_token(path: str) -> bytes:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(2 * MAX_TOKEN_BYTES)
    except OSError as error:
        raise UsageError(f"cannot read the token file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"the token file {path} is not UTF-8 text: save it as UTF-8") from None
    token = text.strip()
    if not token:
        raise UsageError(
            f"the token file {path} is empty: write a token to it, such as `openssl rand -hex 32`"
        )
    if len(token.encode()) > MAX_TOKEN_BYTES:
        raise UsageError(f"the token in {path} is longer than {MAX_TOKEN_BYTES} bytes")
    if not token.isprintable():
        raise UsageError(
            f"the token file {path} has several lines or a control character: expected one line of UTF-8 text"
        )
    return token.encode()


def _load_tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    import ssl  # OpenSSL adds 7 MB of RSS

    key_path = settings.tls_key or settings.tls_cert

    def reject_encrypted_key() -> NoReturn:  # OpenSSL would prompt on the terminal
        raise UsageError(f"the TLS key {key_path} is encrypted: decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, key_path, reject_encrypted_key)
    except OSError as error:
        cause = error.strerror
        if isinstance(error, ssl.SSLError):
            cause = "expected a PEM certificate in --tls-cert, and its PEM private key there or in --tls-key"
        raise UsageError(
            f"cannot load the TLS certificate {settings.tls_cert} with the key {key_path}: {cause}"
        ) from None
    return context
