"""Starts Chromium in a sandbox, with DevTools on its standard streams. That takes no port, and only a shell."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.harnesses.browser.devtools import EXITED, BrowserDied, CommandRefused, DevTools
from rollout_farm.runtimes.base import Sandbox

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")

# Chromium refuses port 1 itself, so a service that has no switch is pointed there and makes no connection.
_NOWHERE = "http://127.0.0.1:1"
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--user-data-dir=profile",
    "--no-startup-window",
    "--no-first-run",
    "--password-store=basic",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-smooth-scrolling",
    "--force-color-profile=srgb",
    "--mute-audio",
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-extensions-with-background-pages",
    "--disable-component-update",
    "--disable-default-apps",
    "--disable-domain-reliability",
    "--disable-extensions",
    "--disable-field-trial-config",
    "--disable-sync",
    "--metrics-recording-only",
    "--no-pings",
    "--disable-features=AimEnabled,AutofillServerCommunication,BackForwardCache,HttpsUpgrades,MediaRouter,"
    "NetworkTimeServiceQuerying,OptimizationHints,PreconnectToSearch,Translate,"
    "InitialWebUI,WebUIOmniboxAimPopup,WebUIOmniboxPopup,WebUIReloadButton",
    f"--gaia-url={_NOWHERE}",
    f"--gcm-checkin-url={_NOWHERE}",
    f"--component-updater=url-source={_NOWHERE}",
)
# The services that only a profile can switch off.
_PREFERENCES = {
    "alternate_error_pages": {"enabled": False},
    "autofill": {"credit_card_enabled": False, "profile_enabled": False},
    "browser": {"enable_spellchecking": False},
    "credentials_enable_service": False,
    "net": {"network_prediction_options": 2},
    "profile": {"password_manager_leak_detection": False},
    "safebrowsing": {"enabled": False},
    "search": {"suggest_enabled": False},
    "spellcheck": {"dictionaries": [], "dictionary": ""},
}
_PREPARE = r"""
for name; do program=$(command -v "$name") && break; done
[ -n "$program" ] || exit 127
case $program in /*) ;; *) program=$PWD/$program ;; esac
folder=$(mktemp -d) && mkdir -p "$folder/profile/Default" || exit 1
cat >"$folder/profile/Default/Preferences" || exit 1
echo '{"dns_over_https": {"mode": "off"}}' >"$folder/profile/Local State"
printf '%s\n' "$program" "$folder" "$(id -u)" "$BROWSER_START_URL"
"""
# Chromium makes a socket under TMPDIR, and gives up if its path is over 107 bytes.
_START = 'cd "$0" && HOME=$0 TMPDIR=. exec "$@" 3<&0 4>&1 </dev/null >log 2>&1'
_SECONDS = 120
_NO_SANDBOX = (
    "Chromium's own sandbox does not work for this user here. "
    'Run as root, or turn it off with args = ["--no-sandbox"] in the harness\'s section. '
)


def missing(names: Sequence[str]) -> str:
    return (
        f"there is no Chromium (looked for {', '.join(names)}): install it where the sandbox's commands run, as by "
        "`apt-get install chromium` on Debian, or set the harness's `executable`"
    )


@asynccontextmanager
async def running(
    sandbox: Sandbox, names: Sequence[str], args: Sequence[str], user: str | None, env: Mapping[str, str]
) -> AsyncIterator[tuple[DevTools, str]]:
    """A browser with a fresh profile, and the sandbox's BROWSER_START_URL. If it dies, that is a Failure."""
    prepare, preferences = ["/bin/sh", "-c", _PREPARE, "sh", *names], json.dumps(_PREFERENCES).encode()
    found = await sandbox.exec(prepare, env=env, user=user, stdin=preferences, timeout=_SECONDS)
    if found.exit_code == 127:
        raise Failure("harness", missing(names), retry=False)
    if found.exit_code:
        raise Failure("harness", f"no folder could be made for Chromium's profile: {found.stderr.strip()[-300:]}")
    program, folder, uid, start_url = found.stdout.split("\n", 3)
    # As root, Chromium starts only without its own sandbox.
    command = ["/bin/sh", "-c", _START, folder, program, *_FLAGS, *(["--no-sandbox"] if uid == "0" else []), *args]
    try:
        async with sandbox.spawn(command, env=env, user=user) as process, DevTools(process) as devtools:
            yield devtools, start_url.strip()
    except CommandRefused as refusal:
        raise Failure("harness", f"Chromium refused a command, and may be too old: {refusal}") from None
    except BrowserDied as death:
        log = (await sandbox.exec(["tail", "-c", "20000", f"{folder}/log"], user=user, timeout=_SECONDS)).stdout
        # A page that the model opens can crash or hang its tab, but not end the browser.
        kind = Failure if str(death) == EXITED else Unexplained
        raise kind("harness", f"Chromium {death}. {_log_tail(log)}".strip()) from None


def _log_tail(log: str) -> str:
    lines = [line for line in log.splitlines() if "dbus" not in line]
    fatal = [line for line in lines if "FATAL" in line or "No usable sandbox" in line]
    advice = _NO_SANDBOX if any("sandbox" in line.lower() or "zygote" in line for line in fatal) else ""
    return advice + (fatal[0][:600] if fatal else "\n".join(lines)[-600:])
