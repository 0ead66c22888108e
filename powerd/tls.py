"""How powerd connects to BMCs and other servers over TLS, whatever the version of Python."""

import ssl
import warnings
from functools import lru_cache
from pathlib import Path

from powerd.errors import PowerdError

_LEGACY_SERVER_CONNECT = 0x4  # Python names it from 3.12


def tls_context(
    ca_file: Path | None, failure: type[PowerdError], *, verify: bool = True, older: bool = False
) -> ssl.SSLContext:
    """Trusts `ca_file`, or else this machine's authorities. Raises `failure` if the file cannot be used.

    `older` also accepts TLS 1.0, weak ciphers and short keys. The context is shared, so it must not be changed.
    """
    ca_file = ca_file if verify else None
    try:
        return _context(ca_file, ca_file.stat().st_mtime if ca_file else 0.0, verify, older)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise failure(f"cannot read the ca_file {ca_file}: {cause}") from None


@lru_cache(maxsize=256)
def _context(ca_file: Path | None, _modified: float, verify: bool, older: bool) -> ssl.SSLContext:
    """Cached, since loading the system's authorities takes longer than a request."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the server's own certificate may serve as the ca_file
    # From Python 3.13 this refuses an authority without a key usage, such as `openssl req -x509` makes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.minimum_version = ssl.TLSVersion.TLSv1_2  # Debian 12's Python leaves it open
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if older:
        context.set_ciphers("ALL:!aNULL:!eNULL:@SECLEVEL=0")
        context.options |= _LEGACY_SERVER_CONNECT
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            context.minimum_version = ssl.TLSVersion.TLSv1
    return context
