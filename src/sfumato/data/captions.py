"""Captions from metadata records, and paraphrases of them for augmentation."""

import random
import re
from pathlib import Path

from sfumato.config import Config, PositiveInt
from sfumato.data.metadata import Record, read_split, report_excluded
from sfumato.errors import SfumatoError

CAPTION_COLUMNS = ("text", "caption", "prompt", "description")
SURNAME_PARTICLES = ("van", "de", "da", "del", "della", "el", "la", "der", "von", "di")
SEMART_GENRES = {"still-life": "still life", "genre": "genre painting", "religious": "religious painting", "other": ""}

GENERIC_NOUNS = ("painting", "image", "painting", "canvas", "scene", "work")
GENRE_SYNONYMS = {
    "cityscape": ("cityscape", "city view", "town scene", "urban scene"),
    "landscape": ("landscape", "landscape painting", "view of nature", "country scene"),
    "genre painting": ("genre painting", "scene of everyday life", "scene with people"),
    "sketch and study": ("sketch", "study", "drawing"),
    "nude painting": ("nude", "nude painting"),
}
PRINT_MOVEMENTS = {"Ukiyo-e": ("ukiyo-e", "Japanese woodblock", "Japanese"), "Shin-hanga": ("shin-hanga", "Japanese")}
BY_ARTIST = ("by {}", "in the manner of {}", "in the style of {}", "painted by {}", "after {}", "like {}", "{} style")
FUNCTION_WORDS = ("a", "an", "the", "of", "with", "and", "in", "on", "at", "by")
IN_MOVEMENT = ("in the {} style", "{}", "{} style", "{} art")


class CaptionConfig(Config, frozen=True):
    columns: tuple[str, ...] = ()  # joined by commas; by default, the first of CAPTION_COLUMNS that has text
    variant_count: PositiveInt = 1  # per image: the caption, then paraphrases


def read_captioned_images(directory: Path, split: str, config: CaptionConfig) -> dict[Path, Record]:
    """Return the records of the images in `split` that have a caption, and log the other images."""
    records = read_split(directory, split)
    known = sorted({column for record in records.values() for column in record})
    if records and (unknown := [column for column in config.columns if column.lower() not in known]):
        raise SfumatoError(f"{directory} has no column {unknown[0]!r}; its columns are: {', '.join(known) or 'none'}")
    captioned = {path: record for path, record in records.items() if get_caption(record, config)}
    if not captioned:
        raise SfumatoError(
            f"no image in {directory} has a caption: give a metadata.jsonl or metadata.csv with the columns file_name "
            f"and text, or a .txt beside each image (columns found: {', '.join(known) or 'none'})"
        )
    skipped = [path.relative_to(directory) for path in records.keys() - captioned.keys()]
    report_excluded("Skipped images without a caption", skipped)
    return captioned


def get_caption(record: Record, config: CaptionConfig) -> str:
    cells = [cell for column in config.columns or CAPTION_COLUMNS if (cell := record.get(column.lower()))]
    return " ".join(", ".join(cells if config.columns else cells[:1]).split())


def get_genre(record: Record) -> str:
    """Return the column `genre`, or SemArt's `type` translated to the same labels."""
    name = (record.get("genre") or record.get("type", "")).lower()
    return SEMART_GENRES.get(name, name)


def generate_caption_variants(record: Record, config: CaptionConfig) -> list[str]:
    """Return the caption and its paraphrases, seeded by the caption. They use only `config.columns`, if set."""
    text = get_caption(record, config)
    if config.columns:
        record = {column.lower(): record.get(column.lower(), "") for column in config.columns}
    rng = random.Random(text)
    return [text, *(_paraphrase_caption(text, record, rng) for _ in range(config.variant_count - 1))]


def _paraphrase_caption(text: str, record: Record, rng: random.Random) -> str:
    """Return a sentence from a subset of the title, genre, movement and artist, or else of the caption's clauses."""
    artist, movement = record.get("artist") or record.get("author", ""), record.get("movement", "")
    fields = {value.lower() for value in (artist, f"by {artist}", movement, get_genre(record))}
    clauses = [clause for clause in re.split(r"[,.;] ", text) if clause.lower() not in fields]
    subject = record.get("title") or ", ".join(clause for clause in clauses if rng.random() < 0.75)
    if (tags := record.get("subject_tags")) and rng.random() < 0.7:
        subject = (f"{subject}, " if subject and rng.random() < 0.25 else "") + _describe_subjects(tags.split(";"), rng)
    subject, genre, movement, artist = (
        value if rng.random() < probability else ""
        for value, probability in ((subject, 0.85), (get_genre(record), 0.3), (movement, 0.3), (artist, 0.45))
    )
    noun = rng.choice(GENRE_SYNONYMS.get(genre, (genre,)) if genre else GENERIC_NOUNS)
    adjective = rng.choice(PRINT_MOVEMENTS.get(movement, (re.sub(r"ism\b", "ist", movement), movement)))
    if (tones := record.get("tone_tags")) and rng.random() < 0.3:
        adjective = f"{rng.choice(tones.split(';'))} {adjective}".strip()
    if (colors := [*filter(None, record.get("color_tags", "").split(";"))]) and rng.random() < 0.9:
        color = rng.choice(colors)
        if subject:
            subject = _insert_color(subject, color, rng)
        else:
            adjective = f"{color} {adjective}".strip()
    suffixes = [rng.choice(BY_ARTIST).format(_shorten_name(artist, rng))] if artist else []
    if not (subject or genre or adjective or artist):
        return text
    if not subject or (not subject.lower().startswith(noun) and rng.random() < (0.7 if genre or adjective else 0.2)):
        noun = "print" if movement in PRINT_MOVEMENTS and rng.random() < 0.7 else noun
        head = _add_article(f"{adjective} {noun}".strip())
        subject = f"{head} {rng.choice(('of', 'of', 'showing', 'with'))} {subject}" if subject else head
    else:
        suffixes += [rng.choice(IN_MOVEMENT).format(adjective)] if adjective else []
        if not re.match(r"(?i)(the|an?|in|on|at|by|two|three)\b", subject) and rng.random() < 0.5:
            subject = _add_article(subject)
    rng.shuffle(suffixes)
    return rng.choice((", ", " ")).join([subject, *suffixes]) + rng.choice(("", "", "."))


def _describe_subjects(tags: list[str], rng: random.Random) -> str:
    """Join up to four of `tags`, each a list of synonyms separated by slashes. People come first."""
    phrases = [rng.choice(tag.split("/")) for tag in rng.sample(tags, min(len(tags), rng.choice((1, 2, 2, 3, 4))))]
    first, *rest = sorted(phrases, key=lambda phrase: not re.search("man|lady|girl|child", phrase))
    return first + "".join(rng.choice((" with ", " with ", " and ", ", ", " in ", " by ")) + phrase for phrase in rest)


def _insert_color(subject: str, color: str, rng: random.Random) -> str:
    """Insert `color` at the start of a random noun phrase of `subject`, or append "in `color`"."""
    words = subject.split()
    is_function_word = [True, *(word.lower() in FUNCTION_WORDS for word in words)]
    starts = [index for index in range(len(words)) if is_function_word[index] and not is_function_word[index + 1]]
    if not starts or rng.random() < 0.2:
        return f"{subject} in {color}"
    start = rng.choice(starts)
    if start and words[start - 1].lower() in ("a", "an"):
        words[start - 1] = _add_article(color)
    else:
        words.insert(start, color)
    return " ".join(words)


def _shorten_name(artist: str, rng: random.Random) -> str:
    """Return the surname with probability 0.7, or else the full name. SemArt writes "GOGH, Vincent van"."""
    words = " ".join(reversed(artist.split(", "))).split()
    start = len(words) - 1
    while start and words[start - 1].lower() in SURNAME_PARTICLES:
        start -= 1
    return " ".join(words[start:] if rng.random() < 0.7 and words[-2:-1] != ["The"] else words)


def _add_article(phrase: str) -> str:
    return f"{'an' if phrase[0].lower() in 'aeiou' else 'a'} {phrase}"
