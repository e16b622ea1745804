"""Secrets in a command line are masked, and what only resembles one is not."""

import shlex

import pytest

from gradaudit.run_dir.masking import mask_arguments, mask_setting

SHAPED = "hf_" + "a1" * 12


@pytest.mark.parametrize(
    ("typed", "masked"),
    [
        ("--hf_token abc --lr 1", "--hf_token *** --lr 1"),
        ("--api-key=abc=def", "--api-key=***"),
        ("--wandbKey abc", "--wandbKey ***"),
        ("--password -abc", "--password ***"),
        (
            "+db.password=abc AWS_SECRET_ACCESS_KEY=abc",
            "+db.password=*** AWS_SECRET_ACCESS_KEY=***",
        ),
        ("--db postgres://ana:a@b@db/runs", "--db postgres://ana:***@db/runs"),
        ("--data=https://abc@store/x", "--data=https://***@store/x"),
        ("https://store/x?part=1&sig=abc", "https://store/x?part=1&sig=***"),
        ("""'{"lr": 1, "token": "a b"}'""", '{"lr": 1, "token": ***}'),
        ("--header 'Authorization: Bearer abc'", "--header Authorization: *** ***"),
        ("--env TOKEN=abc", "--env TOKEN=***"),
        (f"--login {SHAPED}", "--login ***"),
        ("--use-auth --steps 5", "--use-auth --steps 5"),
        ("--tokenizer gpt2 --max-tokens 9 --pad-token x --text-key body", None),
        ("--keep 3 --path s3://bucket/monkey", None),
    ],
)
def test_arguments(typed, masked):
    assert " ".join(mask_arguments(shlex.split(typed))) == (masked or typed)


def test_a_setting_that_a_model_computes_with_stays():
    kept = {
        "key": "image_embeddings",
        "low_pass": "butter",
        "image_token": "<image>",
        "prompt": "key: value",
    }
    assert {name: mask_setting(name, value) for name, value in kept.items()} == kept
    assert (mask_setting("hub_token", "abcdef"), mask_setting("login", SHAPED)) == ("***", "***")


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        ("openai_key", "from-the-environment", "***"),
        ("db_pass", "hunter", "***"),
        ("client", "id:A1b2C3d4", "id:***"),
        (
            "argv",
            ["x.py", "--db-pass", "abc", "--lr", "1"],
            ["x.py", "--db-pass", "***", "--lr", "1"],
        ),
        ("command", "x.py --db-pass abc --lr 1", "x.py --db-pass *** --lr 1"),
        ("animal", "hunter", "hunter"),
    ],
)
def test_a_setting_is_masked_as_its_argument_is(name, value, masked, monkeypatch):
    monkeypatch.setattr("sys.argv", ["x.py", "--db-pass", "hunter", "--openai-key=A1b2C3d4"])
    assert mask_setting(name, value) == masked
