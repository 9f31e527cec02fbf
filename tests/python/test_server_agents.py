"""Frameworks with nothing set but the server's address, and their telemetry off.

Each gets an answer from a real model, and runs a tool for a scripted one."""

import asyncio
import importlib.util
import json
import os
import subprocess
import sys
from typing import Literal

import pytest
from fata_cli import TIMEOUT_S
from fata_server import Server
from scripted_agent import AGENT_SCRIPTS, write_agent

pydantic = pytest.importorskip("pydantic")

QUESTION = "What is the capital of France?"
ANSWER = AGENT_SCRIPTS["answer"]


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]


@pytest.fixture(scope="module")
def real(build_dir, smollm2, tmp_path_factory):
    with Server(build_dir, tmp_path_factory.mktemp("real"), smollm2) as served:
        yield served


@pytest.fixture(scope="module")
def scripted(build_dir, tmp_path_factory):
    folder = write_agent(tmp_path_factory.mktemp("scripted"), {})
    with Server(build_dir, folder, folder) as served:
        yield served


@pytest.fixture
def point_at(monkeypatch):
    """The SDKs insist on a key, which the server ignores."""
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
    quiet |= {"LANGCHAIN_TRACING_V2": "false", "no_proxy": "127.0.0.1"}

    def point(server):
        settings = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        settings |= {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
        for name, value in (settings | quiet).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)

    return point


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Tells the weather."""
        weather.cities.append(city)
        return "Dry"

    weather.cities = []
    return weather


def test_openai_agents(real, scripted, point_at, weather):
    agents = pytest.importorskip("agents")

    async def run(agent):
        return (await agents.Runner.run(agent, QUESTION)).final_output

    async def run_all():
        point_at(real)
        assert "Paris" in await run(agents.Agent("geographer"))
        assert await run(agents.Agent("geographer", output_type=Capital)) == Capital(city="Paris")
        point_at(scripted)
        agent = agents.Agent("forecaster", tools=[agents.function_tool(weather)])
        streamed = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in streamed.stream_events():
            pass
        assert streamed.final_output == await run(agent) == ANSWER

    asyncio.run(run_all())
    assert weather.cities == ["Paris"] * 2


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(real, scripted, point_at, weather, api):
    ai = pytest.importorskip("pydantic_ai")

    async def run_and_stream(agent):
        async with agent:
            whole = await agent.run(QUESTION)
            async with agent.run_stream(QUESTION) as streamed:
                return whole.output, await streamed.get_output()

    point_at(real)
    assert all("Paris" in text for text in asyncio.run(run_and_stream(ai.Agent(f"{api}:fata"))))
    point_at(scripted)
    assert asyncio.run(run_and_stream(ai.Agent(f"{api}:fata", tools=[weather]))) == (ANSWER, ANSWER)
    assert weather.cities == ["Paris"] * 2


@pytest.mark.parametrize("responses", [None, True], ids=["chat", "responses"])
def test_langchain(real, scripted, point_at, weather, responses):
    langchain = pytest.importorskip("langchain_openai")
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool

    point_at(real)
    model = langchain.ChatOpenAI(use_responses_api=responses)
    assert "Paris" in model.invoke(QUESTION).text
    assert model.with_structured_output(Capital).invoke(QUESTION) == Capital(city="Paris")
    with pytest.raises(ContextOverflowError):
        model.invoke("1" * 9000)
    point_at(scripted)
    forecast = tool(weather)
    model = langchain.ChatOpenAI(use_responses_api=responses).bind_tools([forecast])
    first, *others = model.stream(QUESTION)
    reply = sum(others, first)
    assert model.invoke([QUESTION, reply, forecast.invoke(reply.tool_calls[0])]).text == ANSWER
    assert weather.cities == ["Paris"]


def test_guidellm(real, tmp_path):
    """It finds the model's name by itself, and loads the tokenizer under that name."""
    if not importlib.util.find_spec("guidellm"):
        pytest.skip("needs `pip install --no-deps -r tests/requirements-corpus.txt`")
    words = ["run", "--backend", f"kind=openai_http,target={real.url}"]
    words += ["--profile", "kind=synchronous", "--constraint", "kind=max_requests,count=2"]
    words += ["--data", "kind=synthetic_text,prompt_tokens=8,output_tokens=5"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-m", "guidellm", *words]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert done.returncode == 0, done.stderr[-2000:]
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert [request["output_tokens"] for request in requests["successful"]] == [5, 5]
    assert requests["errored"] == []
