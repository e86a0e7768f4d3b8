"""Images, audio, video and files are refused on every route that could bring one."""

import pytest

DATA = "data:application/octet-stream;base64,AAAA"
OPENAI_PARTS = [
    {"type": "image_url", "image_url": {"url": DATA}},
    {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    {"type": "video_url", "video_url": {"url": DATA}},
    {"type": "file", "file": {"file_data": DATA}},
    {"type": "input_image", "image_url": DATA},
    {"type": "input_file", "file_data": DATA},
    {"image_url": DATA},  # vLLM takes a part without a type.
]
SOURCE = {"type": "base64", "data": "AAAA"}
ANTHROPIC_PARTS = [
    {"type": "image", "source": SOURCE},
    {"type": "document", "source": SOURCE},
    {"type": "document", "source": {"type": "content", "content": [{"type": "image"}]}},
    {"type": "container_upload", "file_id": "a"},
]
QUESTION = {"role": "user", "content": "Hi"}


def chat_bodies():
    for part in OPENAI_PARTS:
        for role in ("system", "user", "assistant", "tool"):
            yield {"messages": [{"role": role, "content": [{"type": "text", "text": "Hi"}, part]}]}
        yield {"messages": [QUESTION | {"content": part}]}
    yield {"messages": [QUESTION | {"images": ["AAAA"]}]}
    yield {"messages": [QUESTION, {"role": "assistant", "audio": {"id": "a"}}, QUESTION]}


def completion_bodies():
    yield from chat_bodies()
    yield {"messages": [QUESTION], "modalities": ["text", "audio"]}
    yield {"messages": [QUESTION], "audio": {"voice": "alloy", "format": "wav"}}


def response_bodies():
    for part in OPENAI_PARTS:
        yield {"input": [QUESTION | {"content": [part]}]}
        yield {"input": [{"type": "function_call_output", "call_id": "a", "output": [part]}]}
    yield {"input": [{"type": "input_image", "image_url": DATA}]}


def anthropic_bodies():
    for part in ANTHROPIC_PARTS:
        for block in (part, {"type": "tool_result", "tool_use_id": "a", "content": [part]}):
            yield {"messages": [QUESTION | {"content": [block]}], "max_tokens": 1}
        yield {"system": [part], "messages": [QUESTION], "max_tokens": 1}


def tgi_bodies():
    yield {"inputs": OPENAI_PARTS[:1]}
    yield {"inputs": {"image": DATA, "text": "Hi"}}


@pytest.mark.parametrize(
    ("path", "bodies", "status"),
    [
        ("/v1/chat/completions", completion_bodies, 400),
        ("/invocations", completion_bodies, 400),
        ("/tokenize", chat_bodies, 400),
        ("/v1/responses", response_bodies, 400),
        ("/v1/messages", anthropic_bodies, 400),
        ("/v1/messages/count_tokens", anthropic_bodies, 400),
        ("/chat_tokenize", chat_bodies, 422),
        *((path, tgi_bodies, 422) for path in ("/", "/generate", "/generate_stream", "/tokenize")),
    ],
)
def test_only_text_is_served(smollm_server, path, bodies, status):
    for body in bodies():
        for stream in (False, True):
            response = smollm_server.post(path, body | {"stream": stream})
            assert response.status_code == status, body
            assert "only text is served" in response.text, body
