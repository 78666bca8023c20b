import sys

import pytest

import rlkit
from tests.support import servers
from tests.support.episodes import Scripted, play, qwen_tokenizer

TIME = f"{sys.executable} -m mcp_server_time --local-timezone UTC"
SERVER = """
import sys
from mcp.server import MCPServer
server = MCPServer("sums")
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
"""


def results(server, *calls):
    tokenizer = qwen_tokenizer("qwen2_5")
    said = "".join(
        f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>' for name, arguments in calls
    )
    ((trace,),) = play(
        Scripted(tokenizer, [said, "Done."], "<|im_end|>"), tokenizer, f"task.tools={{mcp:{{{server}}}}}"
    )
    assert calls[0][0] in trace.prompt and len(trace.branches) == 1
    return [message["content"] for message in trace.messages if message["role"] == "tool"]


def test_a_real_server_over_its_standard_streams():
    noon = '{"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}'
    calls = ("convert_time", noon), ("convert_time", "{}"), ("get_current_time", "{}")
    converted, malformed, hidden = results(f"command:'{TIME}',only:[convert_time]", *calls)
    assert "T21:00:00+09:00" in converted and malformed.startswith("Error: ") and "no such tool" in hidden


@pytest.mark.slow
def test_a_server_over_http_and_its_loss_stops_the_run(tmp_path):
    (script := tmp_path / "sums.py").write_text(SERVER)
    with servers.started(script) as address:
        url, call = f"url:'{address}/mcp'", ("add", '{"a": 2, "b": 3}')
        assert results(url, call) == ["5"]
    with pytest.raises(rlkit.RunError, match="connection to the server is lost"):
        results(url, call)


@pytest.mark.parametrize(
    ("server", "said"),
    [
        ("", "either the command"),
        ("command:no-such-program", "did not list its tools .*no-such-program"),
        (f"command:'{TIME}',only:[convert]", "Did you mean 'convert_time'"),
    ],
)
def test_a_server_that_cannot_serve_is_refused(server, said):
    with pytest.raises(rlkit.ConfigError, match=said):
        results(server)
