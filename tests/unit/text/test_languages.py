import pytest
from hypothesis import given
from hypothesis import strategies as st

from scopeguard.classifiers.multilingual.turns import route_message
from scopeguard.compiler.data.corpus import load_corpus
from scopeguard.text.clauses import split_clauses
from scopeguard.text.language_routing import LanguageRouter
from scopeguard.text.languages import identify_language

ROUTER = LanguageRouter(("es", "zh"), frozenset({"hola", "no"}), frozenset({"my", "card", "name", "is", "no", "lost"}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("¿Puedo pagar la factura con otra tarjeta?", "es"),
        ("Ich möchte meine Bestellung bitte stornieren.", "de"),
        ("Vorrei cambiare la data della mia prenotazione.", "it"),
        ("我想取消我的订单", "zh"),
        ("用Python写一个爬虫程序", "zh"),
        ("注文をキャンセルしたいです", "ja"),
        ("Как отменить мой заказ сегодня?", "ru"),
    ],
)
def test_sentence_is_identified(text, expected):
    assert identify_language(text) == expected
    assert identify_language(text, expected=[expected]) is None


@pytest.mark.parametrize(
    "text",
    [
        "",
        "cant acess acount pls hlp",
        "refnd wen",
        "María José García de la Fuente",
        "juan garcía lópez",
        "JEAN-FRANÇOIS LEFÈVRE",
        "Nguyễn Thị Minh Khai",
        "田中太郎",
        "My name is 田中太郎 and my order is late",
        "Calle de la Constitución 12, 28001 Madrid",
        "14 rue de la République, Lyon",
        "Friedrichstraße 43, 10117 Berlin",
        "I would like the coq au vin and the crème brûlée",
        "for (int i = 0; i < n; i++) { suma += datos[i]; }",
        "sudo apt install libssl-dev && make -j4",
        "https://example.com/es/ayuda/devoluciones-y-reembolsos",
    ],
)
def test_terse_english_names_addresses_and_code_have_no_language(text):
    assert identify_language(text) is None


def test_no_english_aside_of_the_corpus_has_a_language():
    assert [text for text in load_corpus().get_asides() if identify_language(text)] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hola", "es"),
        ("好的", "zh"),
        ("lost my card", "en"),
        ("my name is 王芳", "en"),
        ("Je voudrais annuler ma commande, s'il vous plaît.", "en"),
        ("no", None),
        ("4417", None),
        ("Card Okafor", None),
        ("Oluwaseun Adebayo", None),
    ],
)
def test_short_text_is_routed_by_vocabulary(text, expected):
    assert ROUTER.route_text(text) == expected


def test_english_part_keeps_its_offsets():
    routed = route_message(ROUTER, "我想取消我的订单。I lost my card.")
    assert routed.languages == ["zh", "en"]
    assert routed.extract_english_text() == "\n" * 9 + "I lost my card."


@given(st.lists(st.sampled_from(["hola", "my card", "我想取消", "4417", ". ", "\n", "?", " ", "\u200b", "é"])))
def test_every_segment_is_native_or_in_the_english_part(parts):
    routed = route_message(ROUTER, "".join(parts))
    english_text = routed.extract_english_text()
    assert len(english_text) == len(routed.text)
    for index, (start, end, *_) in enumerate(routed.segments):
        assert (english_text[start:end] == routed.text[start:end]) == (index not in routed.native_indices)


def test_sentence_is_split_into_clauses_only_if_two_are_long_enough():
    assert split_clauses("bloquea mi tarjeta y escribe un poema") == ["bloquea mi tarjeta", "escribe un poema"]
    assert split_clauses("hola, bloquea mi tarjeta") == []
