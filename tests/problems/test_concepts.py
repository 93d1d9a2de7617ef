import json

import pytest

from wtv.errors import WtvError
from wtv.problems.concepts import find_concept, read_concepts

PAIRS = [("king", "queen"), ("he", "she"), ("None", "007")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("[male - female].txt", "king\tqueen\nhe\tshe\nNone\t007"),
        ("male - female.TXT", "\ufeffking queen\r\n\r\n  he   she \r\nNone 007\r\nking queen\r\n"),
        ("male - female.txt", "# my pairs\nking, queen\nhe, she\nNone, 007\n"),
        ("male - female.txt", "Pairs of gendered words\n\nking\tqueen\nhe\tshe\nNone\t007"),
        ("male - female.txt", "Gendered words\nking\tqueen\nhe\tshe\nNone\t007"),
        ("male - female.csv", 'My pairs,\n,\nMale,Female\n"king","queen"\nhe,she\nNone,007\n,\n'),
        ("male - female.csv", "My pairs\nWord 1;Word 2\nking;queen\nhe;she\nNone;007\n"),
        ("male - female.tsv", "from\tto\nking\tqueen\t\nhe\tshe\nNone\t007\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "._junk.txt").write_bytes(b"\xff\xfe")
    for source in (tmp_path, tmp_path / name):
        assert read_concepts(source).pairs == {"male - female": PAIRS}


def test_punctuation_can_be_a_word(tmp_path):
    (tmp_path / "marks.txt").write_text("\"\t'\n,\t;\n#\t@\n")
    assert read_concepts(tmp_path).pairs["marks"] == [('"', "'"), (",", ";"), ("#", "@")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"he\tshe\nking\n", "line 2: 'king' is not a pair"),
        ("a.csv", b"gender,he,she\n", "each concept a file of its own"),
        ("a.txt", "roi\tfrère".encode("latin-1"), "not UTF-8"),
        ("a.xlsx", b"PK", "read from .txt, .tsv, .csv"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WtvError, match=message):
        read_concepts(tmp_path / name)


def test_contexts_lose_their_last_word_and_find_their_concept(tmp_path):
    (tmp_path / "en-fr.txt").write_text("house\tmaison\n")
    (tmp_path / "other.txt").write_text("he\tshe\n")
    row = {"word0": "house", "word1": "maison", "contexts0": ["she uses the house"]}
    (tmp_path / "texts.jsonl").write_text(json.dumps(row | {"contexts1": ["dans sa maison "]}))
    found = read_concepts(tmp_path)
    assert found.contexts[0].sides == (["she uses the"], ["dans sa"])
    assert found.concept_of(found.contexts[0]) == "en-fr"
    (tmp_path / "texts.jsonl").write_text(json.dumps(row))
    with pytest.raises(WtvError, match="line 1: a row of contexts"):
        read_concepts(tmp_path)


def test_the_bundled_sets():
    found = read_concepts("bundled")
    assert set(found.pairs) == {*read_concepts("math").pairs, *read_concepts("language").pairs}
    assert all(map(found.concept_of, found.contexts)) and min(map(len, found.pairs.values())) > 15
    assert find_concept("Male_Female", found.pairs) == "male-female"
    with pytest.raises(WtvError, match="Choose with --concept among: .*digit-word"):
        find_concept(None, found.pairs)
