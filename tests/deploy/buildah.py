"""Builds and runs images with Buildah, which needs no daemon. The base image is a stand-in."""

import json
import shlex
import shutil
import ssl
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.deploy.tools import fetch_program, run_command
from tidings.local.servers import cache
from tidings.local.servers.prefix import get_user_cache_directory

# The files that a container runtime mounts. On a read-only root, their mount points must already exist.
RUNTIME_FILES = "run/.containerenv", "etc/hostname", "etc/hosts", "etc/resolv.conf"
MOUNT_POINTS = "dev", "mnt", "proc", "sys", "tmp"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def install_tools():
    if missing := [name for name in ("buildah", "debootstrap") if not shutil.which(name)]:
        assert shutil.which("apt-get"), f"Put {' and '.join(missing)} on PATH."
        run_command("apt-get", "update")
        run_command("apt-get", "install", "--yes", "--no-install-recommends", *missing)


def fetch_debian(suite):
    """Returns a cached tar archive of a minimal Debian `suite`."""
    archive = get_user_cache_directory() / f"debian-{suite}.tar"
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=archive.parent) as directory:
            options = "--variant=minbase", "--include=ca-certificates,netbase,tzdata"
            run_command("debootstrap", *options, suite, "root", cwd=directory)
            run_command("tar", "-cf", "root.tar", "-C", "root", "--exclude=*.deb", ".", cwd=directory)
            Path(directory, "root.tar").replace(archive)
    return archive


class Buildah:
    """Buildah with private storage in `directory`. Its `chroot` isolation shares the host's network."""

    def __init__(self, directory):
        self._command = ["buildah", f"--root={directory}/storage", f"--runroot={directory}/state"]

    def run(self, *arguments):
        return run_command(*self._command, *arguments).strip()

    def create_python_image(self, python_version, suite):
        """Creates `python:<python_version>-<suite>` and its slim variant from Debian and conda-forge."""
        name = f"python-{python_version}"
        program = cache.Program(name, get_user_cache_directory() / name, f"python {python_version}.*")
        container = self.run("from", "scratch")
        self.run("add", container, fetch_debian(suite), "/")
        self.run("copy", container, fetch_program(program), "/usr/local")
        # pip must trust the same certificate authorities as the host, which may use a package mirror.
        self.run("copy", container, Path(ssl.get_default_verify_paths().cafile).resolve(), CA_BUNDLE)
        environ = "PATH=/usr/local/bin:/usr/sbin:/usr/bin", f"SSL_CERT_FILE={CA_BUNDLE}"
        self.run("config", *(f"--env={variable}" for variable in environ), container)
        self.run("run", "--isolation=chroot", container, "python", "-m", "ensurepip")
        image = self.run("commit", "--quiet", "--rm", container)
        self.run("tag", image, f"python:{python_version}-{suite}", f"python:{python_version}-slim-{suite}")

    def build_image(self, dockerfile, context, tag):
        options = "--isolation=chroot", "--pull-never", f"--ignorefile={dockerfile}.dockerignore"
        self.run("build", *options, f"--file={dockerfile}", f"--tag={tag}", context)

    def get_image_config(self, image):
        return json.loads(self.run("inspect", "--type=image", image))["OCIv1"]["config"]

    @contextmanager
    def open_read_only_container(self, image, *options):
        """Yields the command prefix that runs a program in a container of `image`, with no capabilities.

        `buildah run` has no option for a read-only root, so each top-level directory is a read-only volume.
        """
        container = self.run("from", "--pull-never", image)
        try:
            root = Path(self.run("mount", container))
            # Buildah deletes these files after each command, so each command creates them again.
            script = f'touch {shlex.join(str(root / path) for path in RUNTIME_FILES)} && exec "$@"'
            volumes = [
                f"--volume={path}:/{path.name}:ro"
                for path in root.iterdir()
                if path.is_dir(follow_symlinks=False) and path.name not in MOUNT_POINTS
            ]
            yield [
                *("sh", "-c", script, "sh"),
                *self._command,
                "run",
                "--isolation=chroot",
                "--cap-drop=all",
                *volumes,
                *options,
                container,
            ]
        finally:
            self.run("rm", container)
