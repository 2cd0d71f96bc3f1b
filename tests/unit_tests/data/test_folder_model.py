"""A folder under random additions, edits, removals, kills and races, against a plain model."""

import itertools
import os
import random
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager

import pytest

from megatok import MegatokError
from megatok.data import preprocess
from megatok.data.run import schedule
from megatok.io import storage
from tests.corpora import byte_texts, jsonl, write
from tests.vocabularies import tokenizer


class Killed(BaseException):
    pass


class InProcess:
    """Makes each part at once, so that a run's every write can be counted."""

    parallelism = 1

    def __init__(self, work):
        self.work = work

    def submit(self, part, report):
        future = Future()
        future.set_result(self.work(part, report))
        return future


class World:
    """The model is `held`: each file's texts as the last successful run saw them."""

    def __init__(self, draw, root):
        self.draw, self.inputs, self.folder = draw, root / "in", root / "d"
        self.files, self.held, self.numbers = {}, {}, itertools.count()
        self.seen_parts, self.before_write = {}, None
        self.is_unsettled = False
        """Whether a run has failed since the last one that succeeded."""

    def new_texts(self):
        return [f"text {next(self.numbers):05}" for _ in range(self.draw.choice([1, 2, 14]))]

    def put(self, name, texts):
        self.files[name] = texts
        path = write(self.inputs / name, jsonl(texts))
        os.utime(path, ns=(0, next(self.numbers)))  # a coarse clock must not hide the change

    def add(self):
        self.put(f"{self.draw.randrange(100)}-{next(self.numbers)}.jsonl", self.new_texts())

    def edit(self):
        name = self.draw.choice(sorted(self.files))
        self.put(name, [*self.files[name][:-1], self.new_texts()[0]])  # of equal size

    def touch(self):
        name = self.draw.choice(sorted(self.files))
        self.put(name, self.files[name])

    def remove(self):
        if len(self.files) > 1:
            name = self.draw.choice(sorted(self.files))
            (self.inputs / name).unlink()
            del self.files[name]

    def run(self, names=None, **options):
        inputs = [self.inputs / name for name in names or sorted(self.files)]
        options |= {"tokenizer": tokenizer("bytes"), "output_dir": self.folder, "part_bytes": 100}
        return preprocess(inputs, **options)

    def at_a_random_write(self, action):
        left = iter(range(self.draw.randrange(14), -1, -1))

        def before_write():
            if next(left) == 0:
                self.before_write = None
                action()

        self.before_write = before_write

    def documents(self):
        return byte_texts(self.folder) if (self.folder / "index.json").exists() else []

    def check(self, *allowed):
        """The folder holds one of these sets of files, and no part that it listed has changed."""
        found = Counter(self.documents())
        matching = [
            files for files in allowed if found == Counter(itertools.chain(*files.values()))
        ]
        assert matching
        self.held = dict(matching[0])
        for path in self.folder.glob("parts/*.bin"):
            assert self.seen_parts.setdefault(path, path.read_bytes()) == path.read_bytes()

    def update(self):
        """Without --follow-changes a run may only add, after the old documents."""
        before, grows = self.documents(), self.held.items() <= self.files.items()
        try:
            self.run()
        except MegatokError as error:
            assert "--follow-changes" in str(error)
            assert not grows or self.is_unsettled
            self.check(self.held)
            self.run(follow_changes=True)
        else:
            assert grows
            assert self.documents()[: len(before)] == before
        self.check(self.files)
        self.is_unsettled = False

    def update_in_shards(self):
        for index in self.draw.sample(range(3), 3):
            self.run(shard=(index, 3), follow_changes=True)
            self.check(self.held, self.files)
        self.check(self.files)
        self.is_unsettled = False

    def get_killed(self):
        def kill():
            raise Killed

        self.at_a_random_write(kill)
        try:
            self.run(follow_changes=True)
        except Killed:
            self.is_unsettled = True
        self.before_write = None
        self.check(self.held, self.files)

    def race(self):
        """Two runs append a file each, the second while the first is at work."""
        self.update()
        self.add(), self.add()
        done, (first, second) = [], list(self.files)[-2:]

        def append(name):
            try:
                self.run([name], append=True)
                done.append(name)
            except MegatokError:
                self.is_unsettled = True

        self.at_a_random_write(lambda: append(second))
        append(first)
        self.before_write = None
        undone = [name for name in (first, second) if name not in done]
        subsets = itertools.chain(*(itertools.combinations(undone, size) for size in range(3)))
        self.check(
            *(self.held | {name: self.files[name] for name in (*done, *more)} for more in subsets)
        )


@pytest.mark.parametrize("seed", [*range(6), 63, 88])
def test_a_folder_holds_what_the_model_says(seed, tmp_path, monkeypatch):
    def counted(original):
        def call(*arguments):
            if world.before_write:
                world.before_write()
            return original(*arguments)

        return call

    world = World(random.Random(seed), tmp_path)
    in_process = contextmanager(lambda work, processes: (yield InProcess(work)))
    monkeypatch.setattr(schedule, "local_executor", in_process)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for name in ("write", "move"):
        monkeypatch.setattr(storage, name, counted(getattr(storage, name)))
    changes = [world.add, world.add, world.edit, world.touch, world.remove]
    runs = [world.update, world.update_in_shards, world.get_killed, world.get_killed, world.race]
    world.add()
    for _ in range(7):
        for change in world.draw.choices(changes, k=2):
            change()
        world.draw.choice(runs)()
    world.update()
