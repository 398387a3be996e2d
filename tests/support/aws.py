"""An environment in which the AWS SDK finds only fake static credentials, and contacts no host."""

import os

ACCESS_KEY_ID = "AKIAFAKEFAKEFAKEFAKE"
SECRET_ACCESS_KEY = "fake-secret-access-key"
SESSION_TOKEN = "fake-session-token"
REGION = "eu-west-1"

_VARIABLES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
    "AWS_SESSION_TOKEN": SESSION_TOKEN,
    "AWS_REGION": REGION,
}


def replace_aws_variables(environ):
    return {name: value for name, value in environ.items() if not name.startswith("AWS_")} | _VARIABLES


def set_offline_aws_environ(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in _VARIABLES.items():
        monkeypatch.setenv(name, value)
