"""Chat templates of our own, which between them use each feature of the widely used ones."""

import json
from functools import cache

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

from cmfjax.model.hf.chat_files import read_chat_files
from tests.support import tiny

SPECIAL = ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "[ASK]", "[/ASK]", "[CALLS]", "[WITH]")
ORDINARY = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<table>")
TEMPLATES = {
    # A default system prompt, and no tools.
    "plain": (
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # Tagged calls, thinking that earlier turns lose, a namespace, slices and string methods.
    "thinking": (
        "{% set seen = namespace(last=0) %}{% for m in messages[::-1] %}"
        "{% if m.role == 'user' %}{% set seen.last = messages | length - loop.index %}{% break %}"
        "{% endif %}{% endfor %}"
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% set text = m.content %}"
        "{% set thought = m.reasoning_content | default('') %}"
        "{% if m.role == 'assistant' and '</think>' in text %}"
        "{% set thought = text.split('</think>')[0].replace('<think>', '').strip() %}"
        "{% set text = text.split('</think>')[-1].lstrip() %}{% endif %}"
        "{% if m.role == 'assistant' and loop.index0 > seen.last %}"
        "{{ '<think>\\n' ~ thought ~ '\\n</think>\\n\\n' }}{% endif %}"
        "{% generation %}{{ text }}{% for c in m.tool_calls or [] %}<tool_call>"
        "{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>{% endgeneration %}"
        "{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
    ),
    # The date, an argument, trimming, bare JSON calls, indented tools and a named token.
    "dated": (
        "{{ bos_token }}<|im_start|>Year {{ strftime_now('%Y') }}, {{ mood | default('calm') }}"
        "{{ pad_token }}{% if tools is not none %}{% for t in tools %}"
        "{{ t | tojson(indent=2, sort_keys=true) }}{% endfor %}{% endif %}<|im_end|>"
        "{% for m in messages %}<|im_start|>{{ m.role | upper }}\n\n{% if 'tool_calls' in m %}"
        "{% for c in m.tool_calls %}"
        "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}"
        "{% else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>ASSISTANT\n\n{% endif %}"
    ),
    # The system prompt inside a turn, a space before the reply, and names outside the JSON.
    "bracketed": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}"
        "{% if m.role == 'user' %}[ASK] {% if messages[0].role == 'system' and loop.index == 2 %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}"
        "{{ (tools or []) | map(attribute='function.name') | join(' ') }} [/ASK]"
        "{% elif m.role == 'tool' %}[ASK]{{ m.tool_call_id }}={{ m.content }}[/ASK]"
        "{% elif m.tool_calls %}{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
        "[CALLS]{{ c.function.name }}[WITH]{{ c.function.arguments | tojson }}{% endfor %}"
        "{{ eos_token }}{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
    ),
}
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Where it's <sunny> & 暖かい",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1}},
        },
    },
}


def call(city="Zürich", call_id="abcdef123"):
    function = {"name": "get_weather", "arguments": {"days": 2, "city": city}}
    return {"id": call_id, "type": "function", "function": function}


def messages(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


@cache
def tokenizer_json(kind, special=SPECIAL, ordinary=ORDINARY):
    """`bytes`, or SentencePiece in its `metaspace` or older `prepend` spelling."""
    if kind == "bytes":
        tokenizer = Tokenizer.from_str(tiny.tokenizer_json(special))
    else:
        trained = Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=300, show_progress=False)
        trained.train_from_iterator(tiny.short_general_prompts(), trainer)
        model = json.loads(trained.to_str())["model"]
        pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
        vocab, merges = {p: i for i, p in enumerate(pieces)}, [*map(tuple, model["merges"])]
        tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        if kind == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ordinary])
    return tokenizer.to_str()


def write_chat_files(folder, template, kind="bytes", **tokens):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer_json(kind, **tokens), "utf-8")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return read_chat_files(folder)


def _chatml(call, before="", after="", between=""):
    """A template that lists tools, and writes each call `c` as `call`."""
    return (
        "{% if tools %}<|im_start|>{{ tools | map(attribute='function.name') | join(' ') }}"
        "<|im_end|>{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for t in m.tool_calls %}{% set c = t.function %}"
        + call + "{{ '' if loop.last else '" + between + "' }}{% endfor %}" + after
        + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )  # fmt: skip


def _quoted(quote, opener, closer):
    return (
        "{% macro v(x) %}{% if x is string %}Q{{ x }}Q{% elif x is mapping %}{{ '{' }}"
        "{% for k, y in x | dictsort %}{{ k }}:{{ v(y) }}{{ '' if loop.last else ',' }}{% endfor %}"
        "{{ '}' }}{% elif x is sequence %}[{% for y in x %}{{ v(y) }}{{ '' if loop.last else ',' }}"
        "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    ).replace("Q", quote) + _chatml(opener + "call:{{ c.name }}{{ v(c.arguments) }}" + closer)


_PYTHON_CALL = (
    "{{ c.name }}({% for k, x in c.arguments.items() %}{{ k }}=VALUE"
    "{{ '' if loop.last else ', ' }}{% endfor %})"
)
# Each writes calls as the family that it is named after does.
NOTATIONS = {
    "qwen3.5": _chatml(
        "<tool_call>\n<function={{ c.name }}>\n{% for k, x in c.arguments.items() %}"
        "<parameter={{ k }}>\n{{ x | tojson if x is iterable and x is not string else x }}"
        "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        between="\\n",
    ),
    "lfm2": _chatml(
        _PYTHON_CALL.replace("VALUE", """{{ "'" ~ x ~ "'" if x is string else x }}"""),
        "<|call|>[",
        "]<|/call|>",
        ", ",
    ),
    "olmo3": _chatml(
        _PYTHON_CALL.replace("VALUE", "{{ x | tojson }}"), "<calls>", "</calls>", "\\n"
    ),
    "gemma4": "{# <channel|> #}" + _quoted('<|"|>', "<|call|>", "<|/call|>"),
    "functiongemma": _quoted("<escape>", "<start_call>", "<end_call>"),
    "ministral": "{# [/THINK] #}" + _chatml("[CALLS]{{ c.name }}[WITH]{{ c.arguments | tojson }}"),
    "llama3": _chatml("{{ {'name': c.name, 'parameters': c.arguments} | tojson }}"),
}


def notation_frames(folder, name):
    more = ("<|call|>", "<|/call|>", '<|"|>', "[THINK]", "[/THINK]", "<|channel>", "<channel|>")
    return write_chat_files(folder, NOTATIONS[name], special=SPECIAL + more)
