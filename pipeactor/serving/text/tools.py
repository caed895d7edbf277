"""How a model calls tools. That is learned from how its chat template writes a call."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeactor.serving.text.chat import Json, try_render

_NAME, _ARGUMENTS = "probe_function", {"probe_key": "probe_value"}
_QUESTION = {"role": "user", "content": "Hello"}
_TOOL = {"name": _NAME, "description": "", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_TAG = "<tool_call>"
_INSTRUCTIONS = f"""You can call these tools:
{{}}
To call one, reply with
{_TAG}
{{{{"name": <its name>, "arguments": <a JSON object>}}}}
</tool_call>"""


class FunctionCall(NamedTuple):
    """A tool's name, and its arguments as JSON."""

    name: str
    arguments: str


@dataclass(frozen=True)
class ToolFormat:
    """A call is `opener`, and then a JSON object with a "name", and with the arguments at `key`.

    Attributes:
        lists_tools, writes_calls: Whether the template shows the tools, and earlier calls. What
            it would drop is put into the messages' text.
        takes_several: Whether one turn may have several calls.
        is_known: False if the template writes calls in another form than JSON.
        shows_system: Whether it shows a system message. If not, the user's first has the tools.
    """

    opener: str = f"{_TAG}\n"
    key: str = "arguments"
    lists_tools: bool = False
    writes_calls: bool = False
    takes_several: bool = True
    is_known: bool = True
    shows_system: bool = True

    @classmethod
    def of(cls, tokenizer: Any) -> ToolFormat:
        system = try_render(tokenizer, [{"role": "system", "content": _NAME}, _QUESTION])
        return replace(cls._of_calls(tokenizer), shows_system=_NAME in system)

    @classmethod
    def _of_calls(cls, tokenizer: Any) -> ToolFormat:
        def attempt(*messages: Json, **options: Any) -> str:
            return try_render(tokenizer, [_QUESTION, *messages], **options)

        lists = _NAME in attempt(tools=[{"type": "function", "function": _TOOL}])
        turn = {"role": "assistant", "content": ""}
        called = attempt(turn | {"tool_calls": [_CALL]}, add_generation_prompt=False)
        if _NAME not in called:
            return cls(lists_tools=lists)
        said = attempt(turn | {"content": _NAME}, add_generation_prompt=False).partition(_NAME)[0]
        for start, found in _objects(called):
            if found.get("name") == _NAME and _ARGUMENTS in found.values():
                key = next(key for key, value in found.items() if value == _ARGUMENTS)
                twice = attempt(turn | {"tool_calls": [_CALL] * 2}, add_generation_prompt=False)
                return cls(_opener(called[:start], said), key, lists, True, twice.count(_NAME) > 1)
        return cls(lists_tools=lists, writes_calls=True, is_known=False)

    @property
    def signs(self) -> list[str]:
        """The texts by which a reply is seen to begin a call."""
        tag = self.opener.strip().removesuffix("[").strip()
        return [tag] if tag else ['{"', "{\n"]

    def for_template(self, messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
        made = list(messages) if self.writes_calls else _without_tools(messages)
        if tools and not self.lists_tools:
            text = _INSTRUCTIONS.format("\n".join(_dumps(tool["function"]) for tool in tools))
            role = "system" if self.shows_system else "user"
            at = int(role == "user" and made[0]["role"] == "system")
            given = [made.pop(at)["content"]] if made[at:] and made[at]["role"] == role else []
            parts = [*given, text] if self.shows_system else [text, *given]
            made.insert(at, {"role": role, "content": "\n\n".join(parts)})
        return made

    def schema(self, tools: Sequence[Json]) -> Json:
        """Of a call to any of these."""

        def of(function: Json) -> Json:
            arguments = function.get("parameters") or {"additionalProperties": False}
            # With an id of its own, its references lead to its own definitions.
            arguments = {"$id": f"urn:tool:{function['name']}", "type": "object", **arguments}
            properties = {"name": {"const": function["name"]}, self.key: arguments}
            closed = {"required": list(properties), "additionalProperties": False}
            return {"type": "object", "properties": properties, **closed}

        return {"anyOf": [of(tool["function"]) for tool in tools]}

    def calls(
        self, text: str, tools: Sequence[Json], is_valid: Callable[[str], bool] | None = None
    ) -> tuple[str, list[FunctionCall]]:
        """The text before the first whole call to any of these, and all such calls."""
        names, calls, end = [tool["function"]["name"] for tool in tools], [], len(text)
        for start, found in _objects(text):
            call = {"name": found.get("name"), self.key: found.get(self.key)}
            is_call = call["name"] in names and isinstance(call[self.key], dict)
            if is_call and (is_valid is None or is_valid(_dumps(call))):
                calls.append(FunctionCall(found["name"], _dumps(call[self.key])))
                end = min(end, start)
        if calls and self.opener.strip():
            end = max(text.rfind(self.signs[0], 0, end), 0)
        return text[:end], calls


def _opener(before_call: str, before_text: str) -> str:
    """What comes before a call, but not before other text."""
    pieces = [
        re.findall(r"<[^<>]*>|\[/?\w+\]|.", each, re.DOTALL) for each in (before_call, before_text)
    ]
    same = 0
    while same < min(map(len, pieces)) and pieces[0][same] == pieces[1][same]:
        same += 1
    return "".join(pieces[0][same:])


def _objects(text: str) -> Iterator[tuple[int, Json]]:
    """The outermost JSON objects, with where they begin."""
    end = 0
    for brace in re.finditer(r'\{\s*"', text):
        if brace.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, brace.start())
                yield brace.start(), found


def _without_tools(messages: Sequence[Json]) -> list[Json]:
    """Results join the user's turn, since many templates want the roles to alternate."""
    made: list[Json] = []
    for is_users, run in itertools.groupby(messages, lambda each: each["role"] in ("user", "tool")):
        turns = list(run)
        own = list(map(_as_text, turns))
        if is_users and any(each["role"] == "tool" for each in turns):
            own = [{"role": "user", "content": "\n".join(each["content"] for each in own)}]
        made += own
    return made


def _as_text(message: Json) -> Json:
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    calls = (_dumps(call["function"]) for call in message.get("tool_calls", ()))
    parts = [message["content"], *(f"{_TAG}\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, parts))}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
