"""Chat templates of the common kinds, written for the tests, and tokenizers that use them."""

import re
from functools import cache
from pathlib import Path

from megatok.tokenizer import SFTTokenizer
from megatok.tokenizer.engines.encoder import Encoder
from megatok.tokenizer.extended import ExtendedTokenizer
from tests.vocabularies import package_file, tokenizer

CHATML = r"""
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

LLAMA3 = r"""
{{- bos_token }}
{%- for m in messages %}
    {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' }}
    {{- m.content | trim + '<|eot_id|>' }}
    {%- if loop.last and add_generation_prompt %}
        {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
    {%- endif %}
{%- endfor %}"""

# The system text moves into the last question, and an answer has no header.
MISTRAL = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else none %}
{%- set turns = messages if system is none else messages[1:] %}
{%- set last_question = turns | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in turns %}
    {%- if m.role == 'user' %}
        {{- '[INST]' }}
        {%- if system is not none and m is sameas last_question %}{{ system + '\n\n' }}{% endif %}
        {{- m.content + '[/INST]' }}
    {%- elif m.role == 'assistant' %}
        {{- m.content + eos_token }}
    {%- else %}
        {{- raise_exception('Only user and assistant turns may follow the system turn') }}
    {%- endif %}
{%- endfor %}"""

# Reasoning is kept only after the last question, and tool results are shown as a user's turn.
REASONING = r"""
{%- set state = namespace(last_question=-1) %}
{%- for m in messages %}
    {%- if m.role == 'user' %}{% set state.last_question = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- set thought, said = m.reasoning_content | default(''), m.content %}
        {%- if '</think>' in said %}
            {%- set thought = said.split('</think>')[0].split('<think>')[-1] %}
            {%- set said = said.split('</think>')[-1] %}
        {%- endif %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index0 > state.last_question %}{{ '<think>' + thought + '</think>' }}{% endif %}
        {{- said }}
        {%- for call in m.tool_calls %}
            {{- '<call>' + call.function.name + call.function.arguments | tojson + '</call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif m.role == 'tool' %}
        {{- '<|im_start|>user\n<result>' + m.content + '</result><|im_end|>\n' }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + ('<think></think>' if enable_thinking is false else '') }}
{%- endif %}"""

MARKERS = {
    CHATML: ["<|im_start|>", "<|im_end|>"],
    REASONING: ["<|im_start|>", "<|im_end|>"],
    LLAMA3: ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    MISTRAL: ["[INST]", "[/INST]"],
}

CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <a> & é"}}]


@cache
def chat(vocabulary, template=None):
    """An SFTTokenizer on a row of tests.vocabularies, with the template's markers as tokens."""
    markers = MARKERS.get(template)
    return SFTTokenizer(tokenizer(vocabulary), chat_template=template, special_tokens=markers)


def turns(*texts, system=None):
    """A conversation in which the user and the assistant take turns."""
    first = [] if system is None else [{"role": "system", "content": system}]
    roles = ("user", "assistant")
    return first + [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def tool_use(content=None):
    return [
        {"role": "user", "content": "1 + 0?"},
        {"role": "assistant", "content": content, "tool_calls": [CALL]},
        {"role": "tool", "content": "result: 1", "tool_call_id": CALL["id"]},
        {"role": "assistant", "content": "It is 1."},
        *turns("Sure?", "Yes."),
    ]


def trained_runs(tok, ids, mask):
    """The text of each run of trained ids, decoded in its place in the whole."""
    stream, runs = tok.stream(), []
    for place, token_id in enumerate(ids):
        text = stream.step(token_id)
        if mask[place]:
            runs += [] if place and mask[place - 1] else [""]
            runs[-1] += text
    return runs


def samples_of(kind, tok, record):
    """What `preprocess` makes of one record on the reference. A bad record's error is raised."""
    (result,) = kind.encode_records(tok, Encoder(None, tok, refusal="a test"), [record])
    if isinstance(result, Exception):
        raise result
    return result


def trained(tok, conversation, **options):
    ids, mask, _, _ = tok.encode_conversation(conversation, **options)
    return trained_runs(tok, ids, mask)


TRL_TEMPLATES = Path(package_file("trl", "chat_templates"))


def trl_template(name):
    """A model's real template, as the trl package has it."""
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def with_its_tags(template, *more):
    """Bytes, and a special token for each tag that `template` spells: a stand-in for its own."""
    tags = set(re.findall(r"<[^<>\s{}'\"]{2,}>|\[/?[A-Z_]{3,}\]", template))
    tokens = sorted(tags - {"<think>", "</think>"})
    return ExtendedTokenizer(tokenizer("bytes"), tokens=[*tokens, *more])


@cache
def trl_chat(name):
    return SFTTokenizer(with_its_tags(trl_template(name)), chat_template=trl_template(name))


def rendered_by_transformers(tok, template, conversation, **options):
    from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

    names = {f"{role}_token": tok.inv_vocab[getattr(tok, role)] for role in ("bos", "eos")}
    return render_jinja_template([conversation], chat_template=template, **names, **options)[0][0]
