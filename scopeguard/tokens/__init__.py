"""Policy tokens: signed JWTs that name exact versions of scopes."""
