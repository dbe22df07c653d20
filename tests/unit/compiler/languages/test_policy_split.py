import pytest

import scopeguard as sg
from scopeguard.compiler.languages.corpus import SUPPORTED_LANGUAGES, read_rows
from scopeguard.compiler.languages.shared import fit_shared_components
from scopeguard.compiler.languages.split import split_policy

CONFIG = sg.CompilerConfig()
ENGLISH_EXAMPLES = ("I lost my card", "cant acess acount", "José de la Cruz")
SPANISH_EXAMPLE = "¿Puedo pagar la factura con otra tarjeta?"


def split_fields(**fields):
    return split_policy(sg.Policy(**{"name": "test", "description": "Banking."} | fields), CONFIG.languages)


def test_english_policy_is_unchanged():
    split = split_fields(allow=ENGLISH_EXAMPLES, deny=[SPANISH_EXAMPLE])
    assert split.router is None
    assert split.english_policy == split.policy


def test_native_examples_and_traffic_are_kept_out_of_the_english_policy():
    split = split_fields(
        allow=[*ENGLISH_EXAMPLES[:2], SPANISH_EXAMPLE, "perdi mi tarjeta"],
        deny=["Write a poem", "Escribe un poema sobre el mar."],
        traffic=["new pin", "Quiero abrir una cuenta de ahorro."],
    )
    assert split.allow_languages == {2: "es", 3: "es"}
    assert split.english_policy.allow == ENGLISH_EXAMPLES[:2]
    assert split.english_policy.deny == ("Write a poem",)
    assert split.english_policy.traffic == ("new pin",)


@pytest.mark.parametrize("language", SUPPORTED_LANGUAGES)
def test_examples_in_one_language_enable_only_that_language(language):
    split = split_fields(allow=[row.source_text for row in read_rows(language)])
    assert split.router.languages == (language,)
    assert len(split.english_policy.allow) < 0.08 * len(split.policy.allow)


def test_unsupported_language_is_named():
    with pytest.raises(sg.PolicyError, match=r"allow: Italian \(it\) is not supported.*Vorrei"):
        split_fields(allow=[SPANISH_EXAMPLE, "Vorrei cambiare la data della mia prenotazione."])


def test_description_in_another_language_is_rejected():
    with pytest.raises(sg.PolicyError, match=r"description: .* is in Spanish \(es\)\. Write .* in English"):
        split_fields(description="Ayuda a los clientes con sus cuentas y tarjetas.", allow=[SPANISH_EXAMPLE])


def test_shared_components_are_precomputed(monkeypatch):
    monkeypatch.setattr(
        "scopeguard.compiler.languages.shared._fit_components", lambda *args: pytest.fail("Run `make precompute`.")
    )
    shared = fit_shared_components(CONFIG.languages.shared, CONFIG.kernel_ridge)
    assert len(shared.embeddings) == len(shared.rows)
