import logging

import pytest

from rlprof_tracking import Profiler
from rlprof_tracking.records.redaction import bare_address, quote_line, redact, redact_setting
from tests.servers import answering

RANDOM = "9f8e7d6c5b4a39281706f5e4"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no route to https://ann:pw@host/x today", "no route to https://***@host/x today"),
        ("postgresql://ann:a/b@c?d@db:5432/runs", "postgresql://***@db:5432/runs"),
        ("https://ann@lab.org:pw@host", "https://***@host"),
        ("https://token:pw@host/x", "https://***@host/x"),
        ("redis://:pw@host", "redis://***@host"),
        ("http://host:5000/?token=a@b&page=2", "http://host:5000/?token=***&page=2"),
        ("url=https://host/f?sv=1&sig=abc%3D", "url=https://host/f?sv=1&sig=***"),
        ("https://hooks.slack.com/services/T0/B0/xyz", "https://hooks.slack.com/***"),
        ("{'Authorization': 'Basic YW5uOnB3'}", "{'Authorization': '***'}"),
        ("refused Bearer abc.def-ghi", "refused Bearer ***"),
        ('{"apiKey": "a b", "seed": 1}', '{"apiKey": "***", "seed": 1}'),
        ("train.py --hf-token abc --max-tokens 5", "train.py --hf-token *** --max-tokens 5"),
        ("host=db password=abc;user=ann", "host=db password=***;user=ann"),
        (f"key hf_{RANDOM} is wrong", "key *** is wrong"),
    ],
)
def test_a_message_loses_its_secrets(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'reward'",
        "sqlite:///C:/runs/ann@lab/mlflow.db",
        "https://host/@ann/runs?page=2",
        "max_tokens=256, eos_token=</s>, sort_key=episode_return",
        "task-with-a-rather-long-name-of-its-own",
        f"the MLflow run {RANDOM} does not exist",
        "could not call the webhook: HTTPError 404",
    ],
)
def test_a_harmless_message_is_unchanged(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "name",
    ["wandb_api_key", "HF_TOKEN", "token", "apikey", "dbPassword", "client-secret", "logger.auth", "db_pass", "token2"],
)
def test_a_setting_with_a_secret_name_is_hidden(name):
    assert redact_setting(name, "swordfish") == "***"


def test_a_setting_is_also_judged_by_its_value():
    assert redact_setting("judge_key", RANDOM) == "***"
    assert redact_setting("password", 123456) == "***"
    assert redact_setting("notify_webhook", "https://chat.example/abc") == "***"
    assert redact_setting("storage", "mysql://ann:pw@db/studies") == "mysql://***@db/studies"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 256),
        ("max_tokens", "256"),
        ("pad_token_id", 0),
        ("eos_token", "END"),
        ("think_token", "<think>"),
        ("tokenizer", "gpt2"),
        ("use_auth_token", True),
        ("sort_key", "episode_return_mean_100"),
        ("forward_pass", "fused"),
        ("author", "ann"),
        ("commit", RANDOM),
        ("api_key", ""),
    ],
)
def test_a_harmless_setting_is_kept(name, value):
    assert redact_setting(name, value) == value


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://ann:a/b c?d@host:5000/mlflow", "https://host:5000/mlflow"),
        ("https://host:5000?token=a@b", "https://host:5000"),
        ("sqlite:////my runs/mlflow.db?timeout=5", "sqlite:////my runs/mlflow.db"),
    ],
)
def test_an_address_loses_its_login_and_its_query(uri, expected):
    assert bare_address(uri) == expected


@pytest.mark.parametrize(
    ("source", "number", "expected"),
    [
        ('    post("/a", key=b\'k\', end="")  # key "k"', 1, 'post("...", key=b\'...\', end="")'),
        (r'f("a\"b # c", x, r"\\", y)', 1, 'f("...", x, r"...", y)'),
        ('f(f"a {d["key"]} {{", x, f"{y:\'>{n}}", z)', 1, 'f(f"...", x, f"...", z)'),
        ('x if"{"else y["}"]', 1, 'x if"..."else y["..."]'),
        ('f("""a\nkey " # b\nc""", x)', 2, "..."),
        ('f("""a\nkey\nc""", x)', 3, '...""", x)'),
        ("f('a\\\nkey', x)", 2, "...', x)"),
        ('# it\'s """\nf(\n  "key", x,\n)', 3, '"...", x,'),
        ('def (:\nf("unclosed key\ng("key")', 2, 'f("...'),
        ('def (:\nf("unclosed key\ng("key")', 3, 'g("...")'),
        (f"f('a, 'hf_{RANDOM}')", 1, "f('...'***'..."),
        ("x = 1", 2, ""),
        ("x = 1", 0, ""),
    ],
)
def test_a_quoted_line_keeps_only_its_code(source, number, expected):
    assert quote_line(source.splitlines(keepends=True), number) == expected
    assert quote_line(source.splitlines(), number) == expected


def test_no_secret_of_a_tag_an_address_or_an_error_is_stored_or_printed(caplog, capsys, rlprof, monkeypatch):
    caplog.set_level(logging.DEBUG, "rlprof_tracking")
    with answering(lambda request: (401, {}, b"refused: api_key=swordfish")) as (url, _):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{url}?token=swordfish")
        with Profiler(trackers="mlflow", tags={"db": "mysql://ann:sword/fish@db", "api_key": "swordfish"}) as prof:
            prof.step()
        said = [*capsys.readouterr(), caplog.text]
        for command in (["push", prof.run_dir, "--tracker", "mlflow"], ["compare", "mlflow:abc", prof.run_dir]):
            status, *printed = rlprof(*command)
            assert status == 2
            said += printed
    stored = [path.read_text(errors="replace") for path in prof.run_dir.iterdir()]
    assert "api_key=***" in caplog.text
    assert [text for text in [*said, *stored] if "sword" in text] == []
