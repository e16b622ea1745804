"""`gradaudit serve` with no tokens lets in its own user, and nobody else."""

import socket
import stat

from cli.harness import auditor, gradaudit, in_process, query
from cli.mishaps import JOB
from gradaudit_protos.own_tokens import own_token, token_file


def test_its_users_jobs_and_queries_need_no_set_up_and_another_user_is_refused(tmp_path):
    with auditor(tmp_path) as (address, server):
        port = int(address.rpartition(":")[2])
        source, another_user = ("--auditor", f"localhost:{port}"), {"XDG_STATE_HOME": str(tmp_path)}
        said = gradaudit(tmp_path, "exec", *source, "--", *JOB, "--faulty", 1).stderr
        assert "2 ranks audited: 1 error; see" in said
        (incident,) = query(tmp_path, "incidents", *source)
        assert in_process(tmp_path, "acknowledge", incident["id"], *source).returncode == 0
        refused = in_process(tmp_path, "incidents", *source, **another_user)
        assert (refused.returncode, "needs a token" in refused.stderr) == (1, True)

        read = token_file(port, "read")
        assert [stat.S_IMODE(each.stat().st_mode) for each in (read, read.parent)] == [0o600, 0o700]
        assert str(read) in server.stderr
        assert read.read_text() not in server.stderr
        given = {"GRADAUDIT_READ_TOKEN_FILE": str(read), **another_user}
        assert len(query(tmp_path, "incidents", *source, **given)) == 1
        server.process.terminate()
        assert server.finish() == 0
    assert not read.exists()


def test_a_token_is_offered_only_to_the_port_on_this_machine_that_it_was_made_for(monkeypatch):
    file = token_file(7070, "read")
    file.parent.mkdir(exist_ok=True)
    file.write_text("secret")
    addresses = ("127.0.0.1:7070", "[::1]:7070", "127.0.0.1:7071", "192.0.2.1:7070", "nonsense")
    assert [own_token(each, "read") for each in addresses] == ["secret", "secret", "", "", ""]
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    assert own_token(addresses[0], "read") == ""


def test_insecure_makes_none_and_a_home_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    homeless = {"XDG_STATE_HOME": str(tmp_path / "file")}
    failed = gradaudit(tmp_path, "serve", "--listen", "127.0.0.1:0", "--metrics", "off", **homeless)
    assert (failed.returncode, "cannot keep its tokens" in failed.stderr) == (1, True)
    with auditor(tmp_path, "--insecure", **homeless) as (address, _):
        assert query(tmp_path, "runs", "--auditor", address, **homeless) == []
