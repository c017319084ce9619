"""What the server makes of a harness's prompts and answers, with real tokenizers."""

import asyncio
import json

import pytest
import transformers
from support.runs import codes
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from peft_materialize.serve.traffic import Traffic, TrafficCounter

WORDS = ["<unk>", "<bos>", "<turn>", "user", "a", "b"]
BOS, TURN, USER, A, B = range(1, 6)
TURNS = "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} {% endfor %}"


def tokenizer_of(adds_bos, template):
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(WORDS[:3])
    if adds_bos:
        inner.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<bos>", chat_template=template)


MODELS = {
    "both add it": (True, "<bos> " + TURNS),
    "the tokenizer adds it": (True, TURNS),
    "the template adds it": (False, "<bos> " + TURNS),
    "none adds it": (False, TURNS),
    "no template": (True, None),
}


def traffic_of(model, *requests, choices=(), status=200):
    counter = TrafficCounter()
    counter.use_tokenizer(tokenizer_of(*MODELS[model]))

    async def ignore(message):
        pass

    async def answer(request):
        send = counter.watch("/v1/completions", json.dumps(request).encode(), ignore)
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": json.dumps({"choices": choices}).encode()})

    for request in requests:
        asyncio.run(answer(request))
    return counter.snapshot().since(Traffic())


@pytest.mark.parametrize(
    "model, request_body, expected",
    [
        ("both add it", {"prompt": [BOS, A]}, []),
        ("both add it", {"prompt": [[BOS, A], [A, B]]}, ["bos-missing"]),
        ("both add it", {"prompt": [BOS, BOS, TURN, USER]}, ["bos-twice"]),
        ("both add it", {"prompt": "a b"}, []),
        ("both add it", {"prompt": "a b", "add_special_tokens": False}, ["bos-missing"]),
        ("both add it", {"prompt": "<bos> <turn> user a"}, ["bos-twice"]),
        ("both add it", {"messages": []}, []),
        ("both add it", {"messages": [], "add_special_tokens": True}, ["bos-twice"]),
        ("the tokenizer adds it", {"prompt": [TURN, USER, A]}, []),
        ("the tokenizer adds it", {"prompt": [BOS, TURN, USER, A]}, []),
        ("the template adds it", {"prompt": [A, B]}, []),
        ("the template adds it", {"prompt": [TURN, USER, A]}, ["bos-missing"]),
        ("none adds it", {"prompt": [A, B]}, []),
        ("none adds it", {"prompt": [BOS, BOS, A]}, []),
        ("no template", {"prompt": [A, B]}, ["bos-missing"]),
    ],
)
def test_a_prompt_must_begin_as_the_model_would_begin_it(model, request_body, expected):
    assert codes(traffic_of(model, request_body).findings()) == expected


@pytest.mark.parametrize(
    "prompts, expected",
    [
        ([[BOS, A, B], [A, B, A], [BOS, A]], ["prompts-cut"]),
        ([[BOS, A, B], [A, B]], ["bos-missing"]),
        ([[A, B], [B, A]], ["bos-missing"]),
    ],
)
def test_only_the_later_windows_of_a_long_text_may_lack_it(prompts, expected):
    requests = [{"prompt": prompt, "echo": True, "max_tokens": 1} for prompt in prompts]
    assert codes(traffic_of("both add it", *requests).findings()) == expected


def test_empty_and_cut_off_answers_are_counted_with_their_limit():
    choices = [
        {"text": "7", "finish_reason": "stop"},
        {"text": "The answer", "finish_reason": "length"},
        {"message": {"content": None, "reasoning": "first"}, "finish_reason": "length"},
        {"message": {"content": None, "tool_calls": [{}]}, "finish_reason": "tool_calls"},
    ]
    scored_only = {"prompt": "a", "echo": True, "max_tokens": 1}
    traffic = traffic_of("both add it", {"prompt": "a", "max_tokens": 64}, scored_only, choices=choices)
    assert (traffic.answers, traffic.empty, traffic.cut_off, traffic.token_limit) == (4, 1, 2, 64)


def test_a_request_that_the_server_refuses_is_not_counted():
    assert traffic_of("both add it", {"prompt": [A]}, status=400) == Traffic()
