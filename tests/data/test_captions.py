import csv
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sfumato import SfumatoError
from sfumato.data.captions import (
    CaptionConfig,
    generate_caption_variants,
    get_caption,
    get_genre,
    read_captioned_images,
)
from sfumato.data.metadata import read_semart

TEXTS = ['Café, "at night"', "poplars; a river"]


def read_captions(directory, split="train", columns=()):
    config = CaptionConfig(columns)
    return {
        path.name: get_caption(record, config)
        for path, record in read_captioned_images(directory, split, config).items()
    }


@pytest.fixture
def art(make_image_directory):
    return make_image_directory("art", 2)


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (",", "utf-8-sig"), (";", "utf-8-sig")])
def test_a_table_saved_by_excel_reads_as_a_clean_one(art, delimiter, encoding):
    with (art / "metadata.csv").open("w", encoding=encoding, newline="") as file:
        rows = [["File_Name ", "Text", ""], ["art0.png", TEXTS[0], ""], ["art1.png", TEXTS[1] + "\n", ""], ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert list(read_captions(art).values()) == TEXTS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("file_name,text\nart0.png,Café".encode("cp1252"), "not UTF-8"),
        ("file_name,text\nart0.png,Café".encode("utf-16"), "not UTF-8"),
        ("file_name,text\nart0.png,cafe".encode("utf-16-le"), "not UTF-8"),
        (b"image,text\nart0.png,a", "no column file_name"),
        (b"file_name,words\nart0.png,a", "columns found: words"),
        (b"file_name,text\nart0.png,one, two", "put its text in quotes"),
        (b'file_name,text\nart0.png,"one\nart1.png,two', "not closed"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(art, data, cause):
    (art / "metadata.csv").write_bytes(data)
    with pytest.raises(SfumatoError, match=cause):
        read_captions(art)


def test_a_text_file_beside_each_image(art):
    (art / "art0.txt").write_text(TEXTS[0] + "\n", encoding="utf-8-sig", newline="\r\n")
    (art / "art1.png.txt").write_text(TEXTS[1])
    assert list(read_captions(art).values()) == TEXTS


def test_missing_images_and_empty_captions_are_counted_and_named(captioned, caplog):
    directory = captioned([{"text": "kept"}, {"text": " "}, {"text": None}, {"text": "gone"}])
    (directory / "art3.png").unlink()
    assert read_captions(directory) == {"art0.png": "kept"}
    assert "do not exist (1): 'art3.png'" in caplog.text
    assert "a caption (2): 'art1.png', 'art2.png'" in caplog.text


def test_a_split_directory_keeps_its_test_images_out_of_training(captioned, tmp_path):
    for split in ("train", "test"):
        captioned([{"text": split}], split)
    assert (read_captions(tmp_path), read_captions(tmp_path, "test")) == (
        {"train0.png": "train"},
        {"test0.png": "test"},
    )


def test_semarts_real_tables_are_read_whole(shared):
    for split in ("val", "test"):
        records = read_semart(shared / "data" / "semart" / f"semart_{split}.csv").values()
        text = " ".join(cell for record in records for cell in record.values())
        assert len(records) == 1069
        assert all(len(record) == 8 for record in records)
        assert all(part in text for part in ('"', "DÜRER"))
        assert "&#" not in text
        assert {"landscape", "portrait", "still life"} < {get_genre(record) for record in records}


def test_semart_has_splits_and_a_choice_of_columns(shared, tmp_path, make_image, caplog):
    shutil.copy(shared / "data" / "semart" / "semart_val.csv", tmp_path)
    (tmp_path / "Images").mkdir()
    for name in ("07635-89d_stil.jpg", "of-another-split.jpg"):
        make_image().save(tmp_path / "Images" / name)
    assert read_captions(tmp_path, "val", ("TITLE", "author")) == {
        "07635-89d_stil.jpg": "Still-Life with Flowers and Fruit, CARAVAGGIO"
    }
    assert "do not exist (1,068)" in caplog.text
    assert read_captions(tmp_path, "val")["07635-89d_stil.jpg"].startswith("The attribution")
    with pytest.raises(SfumatoError, match=r"not semart_train\.csv"):
        read_captions(tmp_path)
    with pytest.raises(SfumatoError, match="no column 'NAME'"):
        read_captions(tmp_path, "val", ("NAME",))


def test_semart_saved_again_reads_the_same_or_is_refused(shared, tmp_path):
    source, copy = shared / "data" / "semart" / "semart_val.csv", tmp_path / "semart_val.csv"
    text = source.read_text("latin-1")
    with copy.open("w", encoding="latin-1", newline="") as file:
        csv.writer(file, "excel-tab").writerows(line.split("\t") for line in text.splitlines())
    assert list(read_semart(copy).values()) == list(read_semart(source).values())
    for encoding in ("utf-8", "utf-8-sig"):
        copy.write_text(text, encoding)
        assert list(read_semart(copy).values()) == list(read_semart(source).values())
    copy.write_text(text, "utf-16")
    with pytest.raises(SfumatoError, match="ISO-8859-1"):
        read_semart(copy)


def test_variants_are_varied_sentences():
    record = {"title": "poplars", "genre": "landscape", "movement": "Impressionism", "artist": "Claude Monet"}
    first, *others = generate_caption_variants(
        {"text": "poplars, landscape", **record}, CaptionConfig(variant_count=200)
    )
    assert first == "poplars, landscape"
    assert len(set(others)) > 80
    assert any("in the manner of Monet" in text for text in others)
    assert 0.3 < sum("Monet" in text for text in others) / len(others) < 0.6
    assert not any("Monet" in text for text in generate_caption_variants(record, CaptionConfig(("title",), 50)))


@given(
    st.dictionaries(st.sampled_from(["title", "genre", "movement", "artist", "author"]), st.text("ab, .{}")),
    st.text("ab, ."),
)
def test_any_record_has_the_same_variants_each_time_and_none_is_empty(fields, text):
    record, config = (
        {name: value.strip() for name, value in fields.items()} | {"text": f"x{text}"},
        CaptionConfig(variant_count=8),
    )
    assert generate_caption_variants(record, config) == generate_caption_variants(record, config)
    assert all(text.strip() for text in generate_caption_variants(record, config))
