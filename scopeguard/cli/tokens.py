"""`scopeguard token`."""

import json
import re
import sys
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated

import typer

import scopeguard as sg
from scopeguard.cli.common import StoreOption, print_text

app = typer.Typer(help="Generate keys, and issue, inspect and revoke policy tokens.", no_args_is_help=True)

TokenArgument = Annotated[str, typer.Argument(help="The token, or - to read it from standard input.")]
DURATION_PATTERN = re.compile(r"(?P<count>[1-9][0-9]{0,5})(?P<unit>[smhd])")
DURATION_UNITS = {"s": timedelta(seconds=1), "m": timedelta(minutes=1), "h": timedelta(hours=1), "d": timedelta(days=1)}


@app.command("keygen")
def generate_key(store: StoreOption = None) -> None:
    """Generate a signing key and print its id. Run it again to rotate: tokens from older keys stay valid."""
    issuer = sg.Issuer(sg.Store(store))
    print_text(issuer.keygen())
    print_text(f"The private key is in {issuer.keys}. The store holds only the public key.", stderr=True)


@app.command("issue")
def issue_token(
    refs: Annotated[list[str], typer.Argument(help="The scopes that the token grants.")],
    subject: Annotated[str, typer.Option(help="The token's holder. Written to the decision log.")] = "default",
    expires_in: Annotated[str, typer.Option(help="The token's lifetime, such as 90s, 15m, 12h or 30d.")] = "30d",
    trust_system: Annotated[
        bool, typer.Option("--trust-system", help="Let a server pass the holder's system and tool messages unchecked.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Print a token for exact versions of scopes."""
    lifetime = _parse_lifetime(expires_in)
    issuer = sg.Issuer(sg.Store(store))
    print_text(issuer.issue(refs, subject=subject, lifetime=lifetime, trust_system=trust_system))


@app.command("inspect")
def inspect_token(token: TokenArgument, store: StoreOption = None) -> None:
    """Print a token's claims as JSON, and whether it is valid. Exits 2 if it is not."""
    from scopeguard.tokens.claims import Claims

    token = _read_token(token)
    claims = Claims.decode_unverified(token)
    output = asdict(claims) | {"scopes": dict(claims.scopes), "valid": False}
    try:
        sg.Verifier(sg.Store(store)).verify(token)
        output["valid"] = True
    finally:
        print_text(json.dumps(output, indent=1))


@app.command("revoke")
def revoke_token(token: TokenArgument, store: StoreOption = None) -> None:
    """Revoke a token, given the token or its id. Running servers reject it from their next request."""
    token_id = sg.Issuer(sg.Store(store)).revoke(_read_token(token))
    print_text(f"Revoked {token_id}")


def _parse_lifetime(expires_in: str) -> timedelta:
    match = DURATION_PATTERN.fullmatch(expires_in)
    if match is None:
        raise sg.InputError(f"--expires-in takes a number and a unit, such as 15m, 12h or 30d; got {expires_in!r}.")
    return int(match["count"]) * DURATION_UNITS[match["unit"]]


def _read_token(argument: str) -> str:
    if argument == "-":
        return sys.stdin.read().strip()
    return argument.strip()
