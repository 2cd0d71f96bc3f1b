"""A job whose inputs are finished datasets: it copies their ids, or encodes their texts anew."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from megatok.data.reading.input_files import InputFile
from megatok.data.reading.stored.decoding import decoder_for
from megatok.data.reading.stored.files import Form, StoredFile
from megatok.data.run.job import Job
from megatok.data.run.sentences import Sentences
from megatok.data.store.manifest import Policy
from megatok.data.store.names import CONVERSATIONS
from megatok.errors import ConfigError, MismatchError

# The others keep related records on one side by what only the first inputs tell, such as the clip.
_FORMATS_HELD_OUT_BY_TEXT = (CONVERSATIONS, "input_ids", "tokens")


def fitted_to_inputs(job: Job, files: Sequence[InputFile]) -> Job:
    """The job as it is to run on these files. Raises if its options contradict a dataset's."""
    forms = list(
        {file.form.name: file.form for file in files if isinstance(file, StoredFile)}.values()
    )
    reading = job.reading
    if not forms:
        if reading.input_tokenizer or reading.as_decoded:
            raise ConfigError(
                "--input-tokenizer and --as-decoded are for inputs that are finished datasets, and "
                "none of these is. Drop them."
            )
        return job
    has_samples = any(form.policy and form.policy.samples for form in forms)
    if reading.input_tokenizer and not has_samples and not job.samples:
        for form in forms:
            decoder_for(form, reading)
        return job
    if raw := next((file for file in files if not isinstance(file, StoredFile)), None):
        raise ConfigError(
            f"The ids of {forms[0].name} would be copied, and {raw} must be encoded. Run them "
            "apart, the second with --append. For text, --input-tokenizer encodes both."
        )
    policies = [_policy_to_copy(form, job) for form in forms]
    for form, policy in zip(forms, policies, strict=True):
        if policy != policies[0]:
            raise MismatchError(
                f"{forms[0].name} and {form.name} differ in their BOS, eod or kind of record. Run "
                "them apart. For text, --input-tokenizer encodes both anew, and so alike."
            )
    return _copying(job, forms, policies[0])


def _policy_to_copy(form: Form, job: Job) -> Policy:
    if form.policy is None or form.tokenizer is None:
        raise ConfigError(
            f"{form.name} has no manifest to tell how it was made. Name its tokenizer with "
            "--input-tokenizer, and its text is encoded anew."
        )
    policy = form.policy
    remedy = (
        "Use its first inputs."
        if policy.samples
        else "To encode its text anew, name its tokenizer with --input-tokenizer."
    )
    if form.tokenizer.fingerprint != job.tokenizer.fingerprint:
        raise MismatchError(
            f"{form.name} was made by another tokenizer, a {form.tokenizer.tokenizer_type} of "
            f"{form.tokenizer.vocab_size:,} ids. {remedy}"
        )
    settings, keys = policy.samples or {}, job.reading.json_keys
    has_bos = (
        policy.prepend_bos or job.tokenizer.bos in policy.prefix or settings.get("prepend_bos")
    )
    contradicts = {
        "--append-eod": job.append_eod and not (policy.append_eod or settings.get("append_eod")),
        "--prepend-bos": job.prepend_bos and not has_bos,
        "--split-sentences": job.sentences
        and msgspec.to_builtins(job.sentences) != policy.sentences,
        "--json-keys": len(keys) > 1 or not set(keys) <= set(form.text_fields),
        "--rename": any(new in keys or old in keys for old, new in job.reading.rename),
        "the kind of record": job.samples and job.sample_settings != policy.samples,
    }
    for flag, is_contrary in contradicts.items():
        if is_contrary:
            raise ConfigError(
                f"The ids of {form.name} are copied as they are, and {flag} asks for others. Drop "
                f"that. {remedy}"
            )
    by_text = settings.get("format") in _FORMATS_HELD_OUT_BY_TEXT
    if job.holdout and settings and (settings.get("split_turns") or not by_text):
        raise ConfigError(
            f"--holdout cannot tell from ids which {settings['format']} records belong together. "
            f"Use the first inputs of {form.name}."
        )
    return msgspec.structs.replace(policy, key=None)


def _copying(job: Job, forms: Sequence[Form], policy: Policy) -> Job:
    reading = job.reading
    inspects_text = any(form.is_text_inspected(reading.inspected_columns) for form in forms)
    reading = replace(
        reading,
        json_keys=() if policy.samples else reading.json_keys,
        input_tokenizer=job.tokenizer,
        needs_texts=job.holdout is not None,
        # To keep equal documents on one side of a holdout, any decoding will do.
        as_decoded=reading.as_decoded or not inspects_text,
    )
    if inspects_text:
        for form in forms:
            decoder_for(form, reading)
    return replace(
        job,
        reading=reading,
        copied=policy,
        samples=None,
        append_eod=policy.append_eod and not policy.samples,
        prepend_bos=policy.prepend_bos and not policy.samples,
        sentences=Sentences(**policy.sentences) if policy.sentences else None,
    )
