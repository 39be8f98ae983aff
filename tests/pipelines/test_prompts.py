import csv
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sfumato import SfumatoError
from sfumato.pipelines.prompts import plan_paintings, read_prompts

PROMPTS = ["poplars, by Cézanne", 'a ship called "Hope"', "snow"]


def test_notepad_and_excel_files_give_the_same_prompts(tmp_path):
    path = tmp_path / "prompts.csv"
    path.write_text("\n\n".join(PROMPTS), encoding="utf-8-sig", newline="\r\n")
    assert read_prompts(path) == PROMPTS
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([text.replace(" by ", " by\n"), ""] for text in ["Prompt", *PROMPTS, ""])
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_prompt_column_of_a_table_is_read(tmp_path, delimiter):
    with (tmp_path / "table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["seed", "Prompt"], *enumerate(PROMPTS), [9]])
    assert read_prompts(tmp_path / "table.csv") == PROMPTS


def test_stray_quotes_never_merge_the_lines_of_a_text_file(tmp_path):
    lines = ['"The Scream at sea', "a vase; flowers", 'a canvas of 12"', '"Hope", a "ship"']
    (tmp_path / "prompts.txt").write_text("\n".join(lines))
    assert read_prompts(tmp_path / "prompts.txt") == lines


def test_unclosed_quote_in_a_table_is_refused(tmp_path):
    (tmp_path / "prompts.csv").write_text('"The Scream\nsnow\n')
    with pytest.raises(SfumatoError, match="not valid CSV"):
        read_prompts(tmp_path / "prompts.csv")


@pytest.mark.parametrize(
    ("text", "encoding", "cause"), [("é", "cp1252", "UTF-8"), ("a", "utf-16", "UTF-8"), ("\n", "utf-8", "no prompts")]
)
def test_unusable_file_is_refused_with_its_cause(tmp_path, text, encoding, cause):
    (tmp_path / "prompts.txt").write_text(text, encoding)
    with pytest.raises(SfumatoError, match=cause):
        read_prompts(tmp_path / "prompts.txt")


@given(
    st.lists(
        st.text() | st.sampled_from(["../../x", "CON", "a", "A", "a 2", "a_2", "-rf", "é" * 500]),
        min_size=1,
        unique=True,
    )
)
def test_file_names_are_portable_and_distinct(prompts):
    targets = [job.target for job in plan_paintings(prompts, 3, 0, "out/")]
    assert len(set(targets)) == 3 * len(prompts)
    assert all(
        each.parent == Path("out") and re.fullmatch(r"[a-z0-9][a-z0-9_-]{1,70}\.png", each.name) for each in targets
    )
