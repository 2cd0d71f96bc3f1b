"""What a model learns from our samples besides its weights, and must be saved with."""

from typing import Any, NamedTuple

from megatok.data.rows.calling_trainer import Training
from megatok.data.rows.vocabulary_fit import Vocabulary
from megatok.data.store.datasets import Dataset
from megatok.errors import MismatchError
from megatok.tokenizer.base import Tokenizer
from megatok.tokenizer.chat.new_stop import watch_new_stop
from megatok.tokenizer.chat.serving import teach_stops, template_digest, with_fixed_date


class Served(NamedTuple):
    """Plain text has only a vocabulary."""

    stop_ids: tuple[int, ...] = ()
    template_digests: tuple[str, ...] = ()
    vocabularies: tuple[Vocabulary, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset, tokenizer: Tokenizer | None) -> "Served":
        """A tokenizer fits the data whatever its template, so the manifest knows that better."""
        vocabularies = tuple(filter(None, [Vocabulary.of(dataset)]))
        if not dataset.masks:
            return cls(vocabularies=vocabularies)
        made_by = dataset.manifest.tokenizer if dataset.manifest else None
        stop_ids = getattr(tokenizer or made_by, "stop_ids", ())
        digests = getattr(made_by, "template_digests", ())
        digests = digests or getattr(tokenizer, "template_digests", ())
        return cls(tuple(stop_ids), tuple(digests), vocabularies)

    def joined(self, other: "Served") -> "Served":
        return Served(
            tuple(dict.fromkeys(self.stop_ids + other.stop_ids)),
            tuple(dict.fromkeys(self.template_digests + other.template_digests)),
            tuple(dict.fromkeys(self.vocabularies + other.vocabularies)),
        )

    def check_vocabulary(self, training: Training) -> None:
        saved = _saved_tokenizer(training)
        for vocabulary in self.vocabularies:
            vocabulary.check_tokenizer(getattr(saved, "tokenizer", saved))  # a processor holds one
            vocabulary.check_model(training.model)

    def teach_stops(self, model: Any) -> None:
        teach_stops(model, self.stop_ids)
        watch_new_stop(model)

    def teach_date(self, training: Training) -> None:
        """A template that asks for today's date was trained with a fixed one."""
        saved = _saved_tokenizer(training)
        if self._is_trained(templates := getattr(saved, "chat_template", None)):
            saved.chat_template = with_fixed_date(templates)

    def check_template(self, training: Training) -> None:
        saved = _saved_tokenizer(training)
        is_known = self.template_digests and hasattr(saved, "chat_template")
        if is_known and len(self.template_digests) > 1:
            raise MismatchError(
                f"These samples were made with {len(self.template_digests)} chat templates, and "
                f"{type(training.trainer).__name__} saves one, so the model would be served other "
                "prompts than some were trained on. Preprocess them all with one --chat-template."
            )
        if is_known and not self._is_trained(saved.chat_template):
            raise MismatchError(
                f"{type(training.trainer).__name__} would save a tokenizer that lacks the chat "
                "template of these samples, so the model would be served other prompts than it "
                "was trained on. Give processing_class=tok.to_huggingface(), of the tokenizer "
                "that made them, or give your processor the chat_template of that."
            )

    def _is_trained(self, templates: Any) -> bool:
        return bool(templates) and template_digest(templates) in self.template_digests


def _saved_tokenizer(training: Training) -> Any:
    """The one that `Trainer` puts beside the model."""
    if training.processing_class is not None:
        return training.processing_class
    return getattr(training.data_collator, "tokenizer", None)
