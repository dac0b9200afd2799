import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ortdata._folders import ChatTemplate, Folder
from tests.folders.chats import TURNS, chat, tokenizer

EACH = "{% for m in messages %}"
BY_ROLE = EACH + "{% if m.role == 'user' %}USER{% else %}ANSWER{% endif %}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<start>assistant:"


def by_role(user, answer):
    return BY_ROLE.replace("USER", user).replace("ANSWER", answer)


# What each gives for the chat "a", "b ", "b", "cé", with the assistant's tokens in braces.
STYLES = {
    "ChatML": (
        TURNS,
        "<start>user:a<end>;<start>assistant:{b <end>};"
        "<start>user:b<end>;<start>assistant:{cé<end>};",
    ),
    "Llama 2, which trims, and has no prompt for an answer": (
        by_role("{{ bos_token }}[{{ m.content }}]", " {{ m.content | trim }} {{ eos_token }}"),
        "<s>[a]{ b </s>}<s>[b]{ cé </s>}",
    ),
    "Llama 3, whose next turn follows at once": (
        EACH + "<start>{{ m.content }}<end>{% endfor %}{{ '<start>' * add_generation_prompt }}",
        "<start>a<end><start>{b <end>}<start>b<end><start>{cé<end>}",
    ),
    "Phi-3, which ends the whole text": (
        TURNS.replace(PROMPT, PROMPT + "{% else %}</s>"),
        "<start>user:a<end>;<start>assistant:{b <end>};"
        "<start>user:b<end>;<start>assistant:{cé<end>};</s>",
    ),
    "Qwen3, whose last answer alone thinks": (
        TURNS.replace("m.content", "'()' * (loop.last and loop.index is even) + m.content"),
        "<start>user:a<end>;<start>assistant:{b <end>};"
        "<start>user:b<end>;<start>assistant:{()cé<end>};",
    ),
    "DeepSeek-R1, whose prompt starts no answer in the text": (
        TURNS.replace(PROMPT, PROMPT + "<think>"),
        "<start>user:a<end>;<start>assistant:{b <end>};"
        "<start>user:b<end>;<start>assistant:{cé<end>};",
    ),
    "Command R, which closes twice": (
        by_role("<start>{{ m.content }}<end>", "{{ m.content }}<end></s>"),
        "<start>a<end>{b <end></s>}<start>b<end>{cé<end></s>}",
    ),
    "plain text": (
        by_role("Q {{ m.content | tojson }} A ", "{{ m.content }}."),
        'Q "a" A {b .}Q "b" A {cé.}',
    ),
    "with its own marks": (
        by_role("{{ m.content }}", "> {%- generation %}{{ m.content }};{% endgeneration -%} <end>"),
        "a>{b ;}<end>b>{cé;}<end>",
    ),
}


def template_of(source, **others):
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": source}
    files = {"tokenizer.json": tokenizer().to_str(), "tokenizer_config.json": json.dumps(config)}
    return ChatTemplate(Folder("it", files={n: x.encode() for n, x in (files | others).items()}))


def shown(ids, is_answer):
    starts = [0, *np.flatnonzero(np.diff(is_answer)) + 1]
    texts = [tokenizer().decode(run, False) for run in np.split(ids, starts[1:])]
    return "".join(f"{{{x}}}" if is_answer[at] else x for at, x in zip(starts, texts, strict=True))


@pytest.mark.parametrize("style", STYLES)
def test_each_answer_counts_with_what_ends_it(style):
    source, expected = STYLES[style]
    assert shown(*template_of(source).encode(chat("a", "b ", "b", "cé"))) == expected


@given(st.lists(st.text("a:;<\né😀", min_size=1, max_size=6), min_size=2, max_size=6))
def test_any_texts_count_just_where_the_assistant_says_them(texts):
    turns = ["<start>user:{}<end>;", "<start>assistant:{{{}<end>}};"] * 3
    expected = "".join(map(str.format, turns, texts))
    assert shown(*template_of(TURNS).encode(chat(*texts))) == expected


def test_the_template_is_found_wherever_transformers_keeps_it():
    listed = [{"name": "tools", "template": "x"}, {"name": "default", "template": TURNS}]
    expected = shown(*template_of(TURNS).encode(chat("a", "b")))
    for template in (
        template_of(listed),
        template_of("x", **{"chat_template.jinja": "\ufeff" + TURNS + "\r\n"}),
        template_of(None, **{"chat_template.json": json.dumps({"chat_template": TURNS})}),
    ):
        assert shown(*template.encode(chat("a", "b"))) == expected
    for source, message in ((None, "has no chat template"), ("{% for", "cannot be read")):
        with pytest.raises(ValueError, match=message):
            template_of(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].clear() }}", "unsafe"),
        ("{{ messages[0].content }}", "leaves out message 1"),
    ],
)
def test_a_template_may_refuse_and_runs_in_a_sandbox(source, message):
    with pytest.raises(ValueError, match=message):
        template_of(source).encode(chat("a", "b"))
