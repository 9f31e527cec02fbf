"""`fata serve` with a real model, through OpenAI's, Anthropic's and Ollama's own clients."""

import json
from typing import Literal

import pytest
from fata_server import Server

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")
ollama = pytest.importorskip("ollama")
pydantic = pytest.importorskip("pydantic")

# The client marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

NAME = "smollm2"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def server(build_dir, smollm2, tmp_path_factory):
    flags = "--name", NAME, "--api-key", "key"
    with Server(build_dir, tmp_path_factory.mktemp("server"), smollm2, *flags) as served:
        yield served


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as opened:
        yield opened


def test_openai_chats(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id]
    ask = {"model": NAME, "messages": CAPITAL}
    whole = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (ANSWER, "stop")
    scores = choice.logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == ANSWER
    assert all(s.logprob == s.top_logprobs[0].logprob > s.top_logprobs[1].logprob for s in scores)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (37, len(scores))

    options = {"stop": "ce is", "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**ask, **options) as stream:
        cut = stream.get_final_completion()
    assert cut.choices[0].message.content == "The capital of Fran"
    assert cut.usage.prompt_tokens_details.cached_tokens == 36

    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=CAPITAL)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    with pytest.raises(
        openai.BadRequestError, match=r"has 9\d+ tokens, but the context holds 8192"
    ):
        client.completions.create(model=NAME, prompt="1" * 9000)


def test_openai_scores_continuations(client):
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    result = client.completions.create(
        model=NAME, prompt=prompts, max_tokens=0, echo=True, logprobs=1
    )
    paris, rome = (choice.logprobs for choice in result.choices)
    assert ["".join(scores.tokens) for scores in (paris, rome)] == prompts
    assert paris.top_logprobs[-1] == {" Paris": paris.token_logprobs[-1]}
    assert rome.token_logprobs[-1] < paris.token_logprobs[-1] - 2


def test_openai_parses_a_format_and_a_call(client):
    ask = {"model": NAME, "messages": CAPITAL, "max_tokens": 60}
    city = client.chat.completions.parse(**ask, response_format=City).choices[0].message.parsed
    assert city.continent == "Europe"
    tools = [openai.pydantic_function_tool(City)]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**ask, **options) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", City)
    # The client's own objects must be good as history.
    result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
    ask |= {"messages": [*CAPITAL, choice.message, result], "max_tokens": 1}
    assert client.chat.completions.create(**ask, tools=tools).usage.completion_tokens == 1


def test_openai_responds_and_remembers(client):
    first = client.responses.create(model=NAME, input=CAPITAL[0]["content"])
    assert (first.output_text, first.usage.input_tokens) == (ANSWER, 37)
    ask = {"model": NAME, "input": "And of Italy?", "previous_response_id": first.id}
    with client.responses.stream(**ask, max_output_tokens=16) as stream:
        assert "Rome" in "".join(e.delta for e in stream if e.type == "response.output_text.delta")
    parsed = client.responses.parse(model=NAME, input=CAPITAL, text_format=City).output_parsed
    assert parsed.continent == "Europe"


def test_anthropic(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ask = {"model": NAME, "messages": CAPITAL}
    with anthropic.Anthropic(base_url=server.url, api_key="key") as client:
        assert [model.display_name for model in client.models.list()] == [NAME]
        assert client.messages.count_tokens(**ask).input_tokens == 37
        ask["max_tokens"] = 60
        assert client.messages.create(**ask).content[0].text == ANSWER
        with client.messages.stream(**ask) as stream:
            assert "".join(stream.text_stream) == ANSWER
        assert client.messages.parse(**ask, output_format=City).parsed_output.continent == "Europe"
        tool = {"name": "city", "input_schema": City.model_json_schema()}
        choice = {"type": "tool", "name": "city"}
        (call,) = client.messages.create(**ask, tools=[tool], tool_choice=choice).content
        City.model_validate(call.input)


def test_ollama(server):
    client = ollama.Client(server.url, headers={"Authorization": "Bearer key"}, trust_env=False)
    assert [model.model for model in client.list().models] == [NAME]
    assert [(model.name, model.size_vram) for model in client.ps().models] == [(NAME, 0)]
    assert client.pull(NAME).status == "success"
    assert [step.status for step in client.pull(NAME + ":latest", stream=True)] == ["success"]
    with pytest.raises(ollama.ResponseError, match="cannot pull 'other'"):
        client.pull("other")
    assert client.show(NAME).modelinfo["fata.context_length"] == 8192
    assert client.generate(NAME).done_reason == client.chat(NAME).done_reason == "load"

    pieces = list(client.chat(NAME, CAPITAL, stream=True, options={"num_ctx": 4}, keep_alive=0))
    assert "".join(piece.message.content for piece in pieces) == ANSWER
    last = pieces[-1]
    assert (last.done_reason, last.prompt_eval_count, last.eval_count) == ("stop", 37, 8)
    assert 0 < last.eval_duration < last.total_duration

    begun = [*CAPITAL, {"role": "assistant", "content": "The capital of France"}]
    assert client.chat(NAME, begun).message.content == " is Paris."

    short = client.generate(NAME, CAPITAL[0]["content"], options={"num_predict": 2}, logprobs=True)
    assert (short.response, short.done_reason) == ("The capital", "length")
    assert [score.token for score in short.logprobs] == ["The", " capital"]
    assert client.generate(NAME, "1, 2, 3,", raw=True, options={"stop": [", 5"]}).response == " 4"
    reply = client.chat(NAME, CAPITAL, format=City.model_json_schema())
    assert json.loads(reply.message.content).keys() == {"name", "continent"}
    with pytest.raises(ollama.ResponseError, match="options.typical_p is not supported") as error:
        client.chat(NAME, CAPITAL, options={"typical_p": 0.5})
    assert error.value.status_code == 400
