"""The settings, and single messages to real receivers."""

import html
import json
import re
import socket
import subprocess
import sys

import pytest

from powerd.errors import BadInputError, PowerdError
from powerd.notify import delivery
from powerd.notify.delivery import deliver
from powerd.settings.loading import load_settings
from tests.notify.receivers import CLOUD_HOSTS, SECRET, cloud, mail_server, web, web_server  # noqa: F401

# ruff: noqa: F811

URL = f"json://127.0.0.1/{SECRET}"
NAME = "<!channel> @here <b>x</b> *y* [z](https://example.org) <https://example.org|z>"
CHAT_NAME = f"{NAME} @all <at>ops</at> _u_ `c` &amp; a\\b"
CHAT_SECRET = "S3cretOfTheChat"
SLACK = f"https://{CLOUD_HOSTS[0]}/services/T012/B345/{CHAT_SECRET}"
_INVOKE = (
    f"workflows/0a1b/triggers/manual/paths/invoke?api-version=1&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig={CHAT_SECRET}"
)
TEAMS = [
    f"https://{CLOUD_HOSTS[1]}:443/{_INVOKE}",
    f"https://{CLOUD_HOSTS[2]}:443/powerautomate/automations/direct/{_INVOKE}",
]


def notify_settings(folder, text):
    (folder / "config.yaml").write_text(f"notify: {text}\n")
    return load_settings(folder / "config.yaml")


@pytest.mark.parametrize(
    "text",
    [
        f"['{URL}', '{URL}?to=a, b']",
        f"\n  - {URL}\n  - {URL}?to=a, b",
        "{urls_file: urls}",
        "{urls_credential: urls}",
        "{urls_env: URLS}",
        f"{{urls: '{URL}', urls_env: URLS}}",
    ],
)
def test_urls_come_from_a_list_a_file_the_environment_or_a_credential(tmp_path, monkeypatch, text):
    (tmp_path / "urls").write_text(f"\ufeff# chat\r\n {URL} \r\n\r\n{URL}?to=a, b", encoding="utf-8")
    monkeypatch.setenv("URLS", f"{URL} {URL}?to=a, b")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    settings = notify_settings(tmp_path, text)
    assert settings.notify.read_urls() == [URL, f"{URL}?to=a, b"]
    assert SECRET not in repr(settings) + settings.model_dump_json()


def test_a_variable_that_is_not_set_is_read_from_the_units_file(tmp_path, monkeypatch):
    monkeypatch.setattr("powerd.settings.passwords.ENVIRONMENT_FILE", file := tmp_path / "environment")
    monkeypatch.delenv("URLS", raising=False)
    file.write_text(f'URLS="{URL} {URL}?to=a"\n')
    assert notify_settings(tmp_path, "{urls_env: URLS}").notify.read_urls() == [URL, f"{URL}?to=a"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[hooks.example.org/{SECRET}]", "must be an Apprise URL"),
        (f"{{{URL}: yes}}", "space after the colon"),
        (f"[{{url: '{URL}'}}]", "must be text"),
        (f"{{urls_file: '{URL}'}}", "path of a file"),
        (f"{{urls_env: '{URL}'}}", "name of an environment variable"),
        (f"{{urls_credential: '{URL}'}}", "name of a systemd credential"),
        ("{weekly_summary: true}", "needs urls"),
        ("{urls_file: absent}", "cannot read the urls_file"),
        ("{urls_file: urls}", "line 2 of the urls_file"),
        ("{urls_env: NO_URLS}", "holds no URL"),
    ],
)
def test_a_mistake_is_named_without_the_url(tmp_path, text, cause):
    (tmp_path / "urls").write_text(f"{URL}\n{SECRET}\n")
    with pytest.raises((BadInputError, PowerdError), match=cause) as error:
        notify_settings(tmp_path, text).notify.read_urls()
    assert SECRET not in str(error.value)


def test_a_name_stays_text_in_mail():
    with mail_server() as mail:
        deliver(mail.url, "title", body := f"{NAME}\nBcc: other@example.org")
        deliver(f"{mail.url}&format=html", "title", NAME)
    plain, page = (each.get_body() for each in mail.mails)
    assert (plain.get_content_type(), plain.get_content().splitlines()) == ("text/plain", body.splitlines())
    assert "&lt;b&gt;x" in page.get_content()
    assert "<b>" not in page.get_content()
    assert mail.recipients == ["ops@example.org"] * 2


@pytest.mark.parametrize("url", ["mmost://{}/" + "a" * 26, "json://{}/?:message=text"])
def test_a_name_mentions_nobody_and_links_nowhere_in_a_chat(web, url):
    deliver(url.format(web.address), "title", f"{NAME} {'long ' * 9000}")
    [text] = web.bodies
    assert [sign for sign in ("<!", "@here", "<b>", "](", "://") if sign in text] == []
    assert NAME in text.replace("\N{ZERO WIDTH SPACE}", "").replace("\\", "")
    assert ("*y*" in text) == url.startswith("json")
    assert text.endswith("see the log")


def test_slack_takes_its_own_url_and_gets_names_as_text(cloud):
    deliver(SLACK, "title", CHAT_NAME)
    [attachment] = cloud.posts[0]["attachments"]
    assert cloud.targets == [SLACK.removeprefix("https://")]
    # Slack formats only the fields that `mrkdwn_in` names, and takes <...> for a link or mention in any.
    assert "mrkdwn_in" not in attachment
    assert [sign for sign in ("<", "@all", "://") if sign in attachment["text"]] == []
    assert html.unescape(attachment["text"]).replace("\N{ZERO WIDTH SPACE}", "") == CHAT_NAME


@pytest.mark.parametrize("url", TEAMS)
def test_teams_takes_its_own_url_and_gets_whole_names_as_text(cloud, url):
    deliver(url, "title", f"{CHAT_NAME} {'kvm-12.example.org ' * 100}")
    card = cloud.posts[0]["attachments"][0]["content"]
    text = card["body"][-1]["text"]
    assert cloud.targets == [url.removeprefix("https://").replace(":443", "")]
    assert "entities" not in card["msteams"]
    assert re.findall(r"[*_`\[\]]|<at>|@all|&amp;", re.sub(r"\\.", "", text)) == []
    assert re.sub(r"\\(.)|\N{ZERO WIDTH SPACE}", r"\1", text).startswith(CHAT_NAME)
    assert text.endswith(" kvm-12.example.org\n... and more; see the log")


def test_a_chat_that_refuses_is_named_without_its_url(cloud, tmp_path):
    cloud.status = 403
    (config := tmp_path / "config.yaml").write_text(f"hosts: [kvm1]\nnotify:\n  - {SLACK}\n  - {TEAMS[1]}\n")
    command = [sys.executable, "-m", "powerd", "--config", config, "doctor", "--notify"]
    said = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert "receiver 1 (https), receiver 2 (https): it cannot be notified: it answered with status 403" in said
    assert CHAT_SECRET not in said


def test_the_longest_message_is_delivered(web):
    deliver(web.url, "title", "\n\n".join(["\N{CYRILLIC SMALL LETTER YA}" * 2000] * 66))
    assert web.bodies[0].startswith("\N{CYRILLIC SMALL LETTER YA}" * 2000)


def test_a_hanging_receiver_is_given_up_on(web, monkeypatch):
    web.answers.clear()
    monkeypatch.setattr(delivery, "TIMEOUT", 1)
    with pytest.raises(PowerdError, match="does not answer in time"):
        deliver(web.url, "title", "body")


def test_doctor_sends_a_test_and_gives_each_cause_without_the_url(web, tmp_path):
    with web_server(403) as refusing, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"mailto://me:{SECRET}@127.0.0.1:{closed.getsockname()[1]}?from=a@example.org&to=b@example.org"
        urls = [web.url, refusing.url, dead, f"nosuch://{SECRET}"]
        (config := tmp_path / "config.yaml").write_text(json.dumps({"notify": urls, "hosts": ["kvm1"]}))
        command = [sys.executable, "-m", "powerd", "--config", config, "doctor", "--notify", "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, web.titles) == (1, ["a test"])
    assert SECRET not in done.stdout + done.stderr
    causes = ["took the test", "status 403", "refuses the connection", "does not accept its URL"]
    for finding, cause in zip(json.loads(done.stdout)["findings"], causes, strict=True):
        assert cause in finding["text"]
