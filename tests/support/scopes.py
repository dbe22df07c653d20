"""Modified copies of scopes, which cost no compilation, and stores that hold them."""

import scopeguard as sg
from scopeguard.artifact.manifest import FORMAT


def replace_manifest(scope, tensors=None, **fields):
    """Return a copy of `scope` in the current format, with the manifest `fields` and optionally other `tensors`."""
    manifest = scope.manifest.model_copy(update={"format": FORMAT, **fields})
    return sg.Scope.build(manifest, scope.tensors() if tensors is None else tensors)


def replace_policy(scope, **policy_fields):
    """Return a copy of `scope` with the same probes, as if it had been compiled with `policy_fields`."""
    policy = scope.policy.model_copy(update=policy_fields)
    return replace_manifest(scope, policy=policy, inputs_digest=repr(policy_fields))


def replace_thresholds(scope, **thresholds):
    return replace_manifest(scope, thresholds=scope.manifest.thresholds.model_copy(update=thresholds))


def replace_classifier_config(scope, **config):
    classifier = scope.manifest.classifier
    return replace_manifest(scope, classifier=classifier.model_copy(update={"config": classifier.config | config}))


def create_issuer(directory, *scopes):
    """Return an issuer whose key and store, which holds `scopes`, are in `directory`."""
    issuer = sg.Issuer(sg.Store(directory / "scopes"), directory / "keys")
    issuer.keygen()
    for scope in scopes:
        issuer.store.put(scope)
    return issuer
