"""Write a toy Russian corpus from a few sentence patterns: pages, and conversations about them.

python examples/russian_corpus.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

PEOPLE = ["Рыбак", "Учитель", "Почтальон", "Садовник", "Капитан", "Художник", "Пекарь", "Врач"]
DOINGS = ["читает книгу", "пишет письмо", "чинит лодку", "пьёт чай", "ждёт поезда", "поёт песню"]
PLACES = ["у реки", "в саду", "на вокзале", "возле маяка", "на площади", "в библиотеке"]
TIMES = ["утром", "вечером", "по воскресеньям", "зимой", "после обеда", "каждый день"]


def sentence(draw: random.Random) -> str:
    return " ".join(draw.choice(words) for words in (PEOPLE, TIMES, DOINGS, PLACES)) + "."


def page(number: int, draw: random.Random) -> dict:
    text = " ".join(sentence(draw) for _ in range(draw.randint(3, 8)))
    return {"url": f"https://example.org/{number}", "text": text}


def conversation(person: str, place: str) -> dict:
    return {"prompt": f"Где {person.lower()}?", "completion": f"{person} {place}."}


def write(path: Path, records: list[dict]) -> None:
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")


def main(folder: Path) -> None:
    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "pages.jsonl", [page(number, draw) for number in range(200)])
    write(folder / "chats.jsonl", [conversation(each, draw.choice(PLACES)) for each in PEOPLE])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
