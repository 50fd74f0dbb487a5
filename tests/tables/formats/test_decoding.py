import pytest

from tests.tables.samples import read_content


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_encoding_is_detected_from_late_accent(encoding):
    content = "name,x\n" + "plain,1\n" * 30_000 + "Zoë,2\n"
    assert read_content(content.encode(encoding)).frame["name"][-1] == "Zoë"


def test_note_on_code_page_shows_decoded_word():
    content = "city;n\nМосква;1\nOslo;2".encode("cp1251")  # noqa: RUF001
    assert "'Ìîñêâà' looks garbled" in read_content(content).notes[0]
    assert read_content(content, encoding="cp1251").frame["city"][0] == "Москва"


@pytest.mark.parametrize("name", ["heat (°C)", "dose µg", "cost £", "cost €", "Größe"])
def test_single_cp1252_character_is_decoded(name):
    assert read_content(f"{name},n\n1,2\n".encode("cp1252")).schema.names[0] == name


@pytest.mark.parametrize(
    ("encoding", "city"), [("cp932", "東京"), ("cp1251", "Москва"), ("gbk", "北京")]
)
def test_schema_remembers_encoding_for_files_that_are_not_unicode(encoding, city):
    content = f"{city},n\n{city},1\nOslo,2\n"
    schema = read_content(content.encode(encoding), encoding=encoding).schema
    for later_encoding in (encoding, "utf-8", "utf-16"):
        table = read_content(content.encode(later_encoding), schema)
        assert (table.frame[city][0], table.notes) == (city, [])
