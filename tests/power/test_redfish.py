"""TLS against sushy-tools; what it cannot act out, against a scripted service."""

import json
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from powerd.cluster.states import HostRecord, HostState, Power
from powerd.control.state_machine import HostObservation, advance
from powerd.errors import PowerError
from powerd.power import gateway as gateways
from powerd.power.errors import LoginError, TransientError, UnsupportedError
from powerd.settings.root import Settings
from tests.lab.waiting import wait_until
from tests.power.rigs import UUID, gateway, host_with, need, redfish_rig

SYSTEMS, SYSTEM, RESET = "/redfish/v1/Systems", "/redfish/v1/Systems/1", "/reset"


def link(path):
    return {"@odata.id": path}


class Service(BaseHTTPRequestHandler):
    """A page is JSON, bytes, or a list of (status, headers, body) of which the last stays."""

    def do_GET(self):
        page = self.server.pages.get(self.path, [(404, {}, {})])
        replies = page if isinstance(page, list) else [(200, {}, page)]
        status, headers, body = replies.pop(0) if len(replies) > 1 else replies[0]
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        self.server.resets.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["ResetType"])
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def bmc():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.action = {"target": RESET}
        server.system = {"PowerState": "On", "Actions": {"#ComputerSystem.Reset": server.action}}
        server.pages = {
            "/redfish/v1/": {"Systems": link(SYSTEMS)},
            SYSTEMS: {"Members": [link(SYSTEM)]},
            SYSTEM: server.system,
            RESET: [(202, {}, {"TaskState": "New"})],
        }
        server.resets = []
        server.power = {"driver": "redfish", "address": f"http://127.0.0.1:{server.server_port}"}
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_tls_is_verified_unless_the_operator_says_otherwise(tmp_path):
    with redfish_rig(tmp_path) as rig:
        with pytest.raises(PowerError, match=r"not trusted \(self.signed.*ca_file"):
            gateway(rig.power | {"ca_file": None}).status()
        with pytest.raises(PowerError, match="no PEM certificate"):
            gateway(rig.power | {"ca_file": tmp_path / "password"}).status()
        assert gateway(rig.power | {"ca_file": None, "verify_tls": False}).status() is Power.ON
        assert UUID in gateway(rig.power).system_uuids()


def with_tls(bmc, folder, bits=2048, days=1):
    """Gives the service a certificate from an authority that a plain `openssl req -x509` made, and its context."""
    need("openssl")
    (folder / "names").write_text("subjectAltName=IP:127.0.0.1")
    for command in (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req -newkey rsa:{bits} -nodes -subj /CN=bmc -keyout key.pem -out request.pem",
        f"x509 -req -days {days} -in request.pem -CA ca.pem -CAkey ca.key -CAcreateserial -extfile names -out bmc.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.set_ciphers("DEFAULT:@SECLEVEL=0")
    tls.load_cert_chain(folder / "bmc.pem", folder / "key.pem")
    bmc.get_request = lambda: (tls.wrap_socket(bmc.socket.accept()[0], server_side=True), ("127.0.0.1", 0))
    bmc.power |= {"address": f"https://127.0.0.1:{bmc.server_port}", "ca_file": folder / "ca.pem"}
    return tls


def test_a_plain_authority_is_trusted_where_python_is_strict(bmc, tmp_path, monkeypatch):
    def as_in_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    with_tls(bmc, tmp_path)
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    assert gateway(bmc.power).status() is Power.ON


def test_an_expired_certificate_is_not_blamed_on_the_ca_file(bmc, tmp_path):
    with_tls(bmc, tmp_path, days=0)
    with pytest.raises(PowerError, match=r"has expired.*renew"):
        wait_until(lambda: gateway(bmc.power).status() is not Power.ON)


@pytest.mark.filterwarnings("ignore:ssl.TLSVersion")
@pytest.mark.parametrize(
    ("version", "ciphers", "bits", "cause"),
    [
        ("TLSv1_2", "ECDHE-RSA-AES256-SHA:AES256-SHA", 2048, "version or cipher"),
        ("TLSv1_2", "AES128-GCM-SHA256", 2048, "version or cipher"),
        ("TLSv1", "AES256-SHA", 2048, "version or cipher"),
        ("TLSv1_2", "DEFAULT", 1024, "too weak"),
    ],
)
def test_older_tls_is_named_and_works_once_it_is_allowed(bmc, tmp_path, monkeypatch, version, ciphers, bits, cause):
    def as_built(create=ssl.create_default_context, **options):
        """Debian 12's Python would accept TLS 1.0, and python.org's has fewer ciphers."""
        context = create(**options)
        context.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
        context.set_ciphers(f"{'DEFAULT' if version == 'TLSv1' else 'ECDH+AESGCM'}:@SECLEVEL=2")
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_built)
    tls = with_tls(bmc, tmp_path, bits)
    tls.minimum_version = tls.maximum_version = ssl.TLSVersion[version]
    tls.set_ciphers(f"{ciphers}:@SECLEVEL=0")
    with pytest.raises(PowerError, match=f"{cause}.*older_tls: true") as error:
        gateway(bmc.power).status()
    assert not isinstance(error.value, TransientError)
    assert gateway(bmc.power | {"older_tls": True}).status() is Power.ON
    assert host_with(bmc.power | {"older_tls": True}).power.fingerprint == host_with(bmc.power).power.fingerprint
    with pytest.raises(PowerError, match="not trusted"):
        gateway(bmc.power | {"older_tls": True, "ca_file": None}).status()


def test_a_handshake_that_fails_otherwise_is_not_called_silence(bmc):
    def answer(reply):
        with bmc.socket.accept()[0] as connection:
            connection.recv(9000)
            connection.send(reply)
        raise OSError

    power = bmc.power | {"address": f"https://127.0.0.1:{bmc.server_port}"}
    for reply, cause in ((b"HTTP/1.1 400 Bad Request\r\n\r\n", "not with TLS"), (b"", "broke off the TLS handshake")):
        bmc.get_request = lambda reply=reply: answer(reply)
        with pytest.raises(PowerError, match=cause):
            gateway(power).status()


def error_of(*entries):
    general = {"code": "iLO.0.10.ExtendedInfo", "message": "See @Message.ExtendedInfo for more information."}
    return {"error": general | {"@Message.ExtendedInfo": list(entries)}}


@pytest.mark.parametrize(
    ("status", "body", "kind", "cause"),
    [
        (400, error_of({"MessageId": "Base.1.4.MalformedJSON"}), PowerError, "400 MalformedJSON$"),
        (400, {"Messages": [{"MessageID": "Base.0.10.PropertyUnknown", "MessageArgs": ["X"]}]}, PowerError, r"n \(X\)"),
        (400, error_of({"Message": "No."}, {"MessageId": "Base.1.4.ResourceInUse"}), TransientError, "No.; Resource"),
        (
            400,
            error_of({"MessageId": "IDRAC.1.6.SWC0700", "Message": "iDRAC is not ready."}),
            TransientError,
            "SWC0700",
        ),
        (400, {"error": {"code": "Base.1.4.ActionNotSupported", "message": "No."}}, UnsupportedError, r"No. \(Action"),
        (401, error_of({"MessageId": "Base.1.4.SessionLimitExceeded"}), TransientError, "SessionLimit"),
        (400, error_of({"MessageId": "iLO.2.15.UnauthorizedLoginAttempt"}), LoginError, "user name or password"),
        (403, error_of({"MessageId": "Base.1.5.PasswordChangeRequired"}), LoginError, "new password"),
        (403, error_of({"MessageId": "iLO.2.15.LicenseKeyRequired"}), UnsupportedError, "LicenseKeyRequired$"),
        (403, error_of({"MessageId": "Base.v1_4_0.ResourceAtUriUnauthorized"}), LoginError, "user name or password"),
        (401, error_of({"Message": "Not done, for insufficient user privileges."}), UnsupportedError, "Operator"),
        (401, error_of({"Message": "The maximum number of user sessions is reached."}), TransientError, "sessions"),
        (500, error_of({"Message": "failed, No sufficient LICENSE"}), UnsupportedError, "LICENSE$"),
        (400, {"ResetType@Message.ExtendedInfo": [{"MessageId": "Base.1.8.PropertyMissing"}]}, PowerError, "Missing$"),
        (400, {"error": {"code": "Base.v1_4_0.GeneralError", "Message": "No."}}, PowerError, r"No. \(General"),
        (400, {"Messages": [{"MessageID": "X"}]} | error_of({"MessageID": "X"}), PowerError, "400 X$"),
        (
            400,
            {"error": {"code": "Base.1.4.ResourceInUse", "@Message.ExtendedInfo": [{"Message": "No."}]}},
            TransientError,
            "No.; ResourceInUse$",
        ),
        (400, b"The BMC is busy\r\n", TransientError, "400 The BMC is busy$"),
        (503, b"<html>\n<body>", TransientError, "503 Service Unavailable$"),
        (202, {"TaskState": "Exception", "Messages": [{"Message": "No supply."}]}, PowerError, "No supply"),
        (400, {"error": {"@Message.ExtendedInfo": [None, 3], "message": None}}, PowerError, "400 Bad Request"),
    ],
)
def test_an_error_carries_its_cause_and_is_retried_by_it(bmc, status, body, kind, cause):
    bmc.pages[RESET] = [(status, {}, body)]
    with pytest.raises(PowerError, match=cause) as error:
        gateway(bmc.power).shut_down()
    assert (type(error.value), len(bmc.resets)) == (kind, 3 if kind is TransientError else 1)


def test_a_read_that_is_refused_as_unprivileged_may_be_a_wrong_password(bmc):
    bmc.pages[SYSTEMS] = [(401, {}, error_of({"MessageId": "Base.1.0.InsufficientPrivilege"}))]
    with pytest.raises(LoginError):
        gateway(bmc.power).status()


@pytest.mark.parametrize(
    ("status", "entry"),
    [
        (409, {"MessageId": "IDRAC.2.1.PSU501", "Message": "Server is already powered ON."}),
        (400, {"MessageId": "Base.1.8.NoOperation"}),
    ],
)
def test_a_wake_succeeds_on_a_system_that_is_on_before_it_says_so(bmc, status, entry):
    bmc.pages[SYSTEM] = [*[(200, {}, bmc.system | {"PowerState": "Off"})] * 10, (200, {}, bmc.system)]
    bmc.pages[RESET] = [(status, {}, error_of(entry))]
    gateway(bmc.power).power_on()
    assert bmc.resets == ["On"] * 5


def test_stray_bytes_in_another_field_do_not_hide_the_state(bmc):
    bmc.pages[SYSTEM] = b'{"SerialNumber": "\xff\xff\x01", "PowerState": "Off"}'
    assert gateway(bmc.power).status() is Power.OFF


@pytest.mark.parametrize("reset", ["On", "PushPowerButton"])
def test_a_wake_outlasts_the_refusals_after_a_power_change_but_not_for_ever(bmc, monkeypatch, reset):
    refusal = 400, {}, error_of({"MessageId": "iLO.2.15.InvalidOperationForSystemState", "MessageArgs": ["Busy"]})
    bmc.system["PowerState"], bmc.action["ResetType@Redfish.AllowableValues"] = "Off", [reset]
    bmc.pages[RESET] = [*[refusal] * 6, (200, {}, {}), refusal]
    gateway(bmc.power).power_on()
    assert bmc.resets == [reset] * 7
    monkeypatch.setattr(gateways, "_NO_RETRY_AFTER", 0.1)
    with pytest.raises(PowerError, match=r"InvalidOperationForSystemState \(Busy\)"):
        gateway(bmc.power).power_on()


@pytest.mark.parametrize(
    ("state", "call", "allowed", "sent"),
    [
        ("Off", "power_on", None, ["On"]),
        ("Off", "power_on", ["ForceOn", "ForceOff"], ["ForceOn"]),
        ("Off", "power_on", ["PushPowerButton"], ["PushPowerButton"]),
        ("On", "shut_down", ["ForceOff", "PushPowerButton", "GracefulShutdown"], ["GracefulShutdown"]),
        ("On", "shut_down", ["ForceOff", "PushPowerButton"], ["PushPowerButton"]),
        ("PoweringOn", "power_on", ["PushPowerButton"], []),
        ("PoweringOff", "shut_down", ["PushPowerButton"], []),
        ("PoweringOff", "cut_power", None, ["ForceOff"]),
    ],
)
def test_the_reset_type_follows_the_state_and_what_is_allowed(bmc, state, call, allowed, sent):
    bmc.system["PowerState"] = state
    bmc.action["ResetType@Redfish.AllowableValues"] = allowed
    getattr(gateway(bmc.power), call)()
    assert bmc.resets == sent


def test_a_system_that_cannot_shut_down_gracefully_is_never_forced_off(bmc):
    bmc.action["@Redfish.ActionInfo"] = "/info"
    bmc.pages["/info"] = {"Parameters": [{"Name": "ResetType", "AllowableValues": ["On", "ForceOff"]}]}
    with pytest.raises(PowerError, match="cannot shut down gracefully: it allows only On, ForceOff"):
        gateway(bmc.power).shut_down()
    assert bmc.resets == []


@pytest.mark.parametrize("state", ["PoweringOn", "PoweringOff", None, ["Off"]])
def test_a_state_in_between_is_unknown(bmc, state):
    bmc.system["PowerState"] = state
    assert gateway(bmc.power).status() is Power.UNKNOWN


def test_a_system_that_hangs_while_powering_off_is_stuck_and_not_presumed_asleep(bmc):
    bmc.system["PowerState"] = "PoweringOff"
    observed = HostObservation(Settings(hosts=[host_with(bmc.power)]), 0, 3600, 0, power=gateway(bmc.power).status())
    assert advance(HostRecord(HostState.STOPPING, asked=True), observed)[0].state is HostState.STUCK


def test_a_wake_is_not_lost_on_a_system_that_is_powering_off(bmc):
    bmc.pages[SYSTEM] = [
        (200, {}, bmc.system | {"PowerState": state}) for state in ("PoweringOff", "PoweringOff", "Off")
    ]
    gateway(bmc.power).power_on()
    assert bmc.resets == ["On"]


def test_a_conflict_because_the_host_got_there_first_is_no_error(bmc):
    bmc.pages[SYSTEM] = [(200, {}, bmc.system | {"PowerState": state}) for state in ("Off", "Off", "On")]
    bmc.pages[RESET] = [(409, {}, {})]
    gateway(bmc.power).power_on()
    assert bmc.resets == ["On"]


def test_the_power_button_is_never_pressed_twice(bmc):
    bmc.action["ResetType@Redfish.AllowableValues"] = ["PushPowerButton"]
    bmc.pages[RESET] = [(500, {}, {"error": {"@Message.ExtendedInfo": [{"Message": "Internal error."}]}})]
    with pytest.raises(PowerError, match="500 Internal error"):
        gateway(bmc.power).shut_down()
    assert bmc.resets == ["PushPowerButton"]


def test_a_busy_service_is_asked_again_unless_it_wants_a_long_rest(bmc):
    bmc.pages[SYSTEM] = [(503, {}, b""), (200, {}, bmc.system), (503, {"Retry-After": "600"}, b""), (200, {}, {})]
    assert gateway(bmc.power).status() is Power.ON
    with pytest.raises(PowerError, match="503"):
        gateway(bmc.power).status()


def test_one_of_several_systems_must_be_named_even_if_they_are_on_separate_pages(bmc):
    bmc.pages[SYSTEMS]["Members@odata.nextLink"] = "/more"
    bmc.pages |= {"/more": {"Members": [link(f"{SYSTEMS}/2/")]}, f"{SYSTEMS}/2/": {"PowerState": "Off"}}
    with pytest.raises(PowerError, match=r"set `system`.*: 1, 2"):
        gateway(bmc.power).status()
    assert gateway(bmc.power | {"system": "2"}).status() is Power.OFF


def test_a_redirected_reset_is_still_posted(bmc):
    bmc.pages |= {RESET: [(301, {"Location": "/reset/"}, b"")], "/reset/": [(200, {}, b"")]}
    gateway(bmc.power).shut_down()
    assert bmc.resets == ["GracefulShutdown"] * 2


def test_the_password_does_not_follow_a_link_to_another_origin(bmc):
    bmc.pages[SYSTEMS] = {"Members": [link(f"http://localhost:{bmc.server_port}{SYSTEM}")]}
    with pytest.raises(PowerError, match="points to http://localhost"):
        gateway(bmc.power).status()


@pytest.mark.parametrize(
    ("page", "cause"),
    [
        (b"<html>", "with JSON"),
        (b"[]", "with JSON"),
        (b" " * 5_000_000, "limit"),
        ({"Members": None}, "no computer system"),
    ],
    ids=["html", "list", "huge", "empty"],
)
def test_a_strange_reply_is_a_clear_error(bmc, page, cause):
    bmc.pages[SYSTEMS] = page
    with pytest.raises(PowerError, match=cause):
        gateway(bmc.power).status()


@pytest.mark.parametrize(
    ("metrics", "systems", "watts"),
    [({"Reading": 212.5}, 1, 212.5), ({"Reading": None}, 1, 344), ({"Reading": 900}, 4, None)],
)
def test_power_is_read_from_a_chassis_that_holds_only_this_system(bmc, metrics, systems, watts):
    bmc.system["Links"] = {"Chassis": [link("/chassis")]}
    links = {"ComputerSystems": [link(SYSTEM)] * systems}
    bmc.pages["/chassis"] = {"EnvironmentMetrics": link("/metrics"), "Power": link("/power"), "Links": links}
    bmc.pages |= {"/metrics": {"PowerWatts": metrics}, "/power": {"PowerControl": [{"PowerConsumedWatts": 344}]}}
    assert gateway(bmc.power).watts() == watts


@pytest.mark.parametrize(
    ("address", "origin"),
    [
        ("BMC1", "https://bmc1:443"),
        ("bmc1:8443", "https://bmc1:8443"),
        ("https://bmc1/redfish/v1/", "https://bmc1:443"),
        ("2001:db8::1", "https://[2001:db8::1]:443"),
        ("https://[2001:db8::1]:8443", "https://[2001:db8::1]:8443"),
    ],
)
def test_an_address_may_be_written_in_any_usual_way(address, origin):
    assert host_with({"driver": "redfish", "address": address}).power.origin == origin
