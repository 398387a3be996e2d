"""The `auth` and `tls` members of an endpoint. Both are stored in its encrypted `Credentials`."""

from typing import Annotated

from msgspec import Meta, Struct

_SINGLE_LINE_PATTERN = r"^[^\u0000-\u001f\u007f-\u009f]*$(?!\n)"
_Text = Annotated[str, Meta(max_length=2048, pattern=_SINGLE_LINE_PATTERN)]
_NonEmptyText = Annotated[str, Meta(min_length=1, max_length=2048, pattern=_SINGLE_LINE_PATTERN)]
_Pem = Annotated[str, Meta(min_length=1, max_length=16_000)]


class _Confidential(Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    def __repr__(self) -> str:
        return f"{type(self).__name__}(…)"


class BasicAuth(_Confidential, frozen=True, tag="basic"):
    """HTTP basic authentication."""

    username: _Text
    password: _Text


class OAuth2Auth(_Confidential, frozen=True, tag="oauth2"):
    """The OAuth 2.0 client credentials grant."""

    token_url: Annotated[str, Meta(description="Has the same restrictions as the endpoint's URL.")]
    client_id: _NonEmptyText
    client_secret: _NonEmptyText
    scope: _NonEmptyText | None = None
    audience: _NonEmptyText | None = None


Auth = BasicAuth | OAuth2Auth


class TlsSettings(_Confidential, frozen=True):
    """A client certificate for mutual TLS, and certificate authorities that only this endpoint trusts."""

    certificate: Annotated[
        _Pem | None, Meta(description="PEM: the client certificate, then any intermediate certificates.")
    ] = None
    key: Annotated[_Pem | None, Meta(description="PEM: the unencrypted private key of `certificate`.")] = None
    ca: Annotated[_Pem | None, Meta(description="PEM: trusted in addition to the public authorities.")] = None
