"""Real Apache Kafka in KRaft mode, on loopback: one broker, a cluster, or one behind SASL."""

import asyncio
import signal
import ssl
import subprocess
import time
from contextlib import suppress
from statistics import mode

from aiokafka.client import AIOKafkaClient
from aiokafka.errors import KafkaError
from aiokafka.protocol.admin import CreateAclsRequest

from harness.brokers.jars import kafka_classpath
from harness.brokers.other_systems import admin_of
from harness.brokers.proxy import Proxy, Route
from harness.isolation import clean_environment
from harness.names import free_port
from harness.processes import Process
from harness.waiting import eventually

_CLUSTER_ID = "Y2FsZmtpdC10ZXN0cy0wMQ"
_READY = "Kafka Server started"
_START_TIMEOUT = 150
# These start a broker sooner, and leave it slower.
_QUICK_START = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
# The heap and the collector of Kafka's own start script, and the JVM's whole JIT.
_FULL_SPEED = ["-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20"]
_JVM = [
    "-XX:-UsePerfData",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
]
_RESOURCES = {"topic": 2, "group": 3}
_OPERATIONS = {
    "All": 2,
    "Read": 3,
    "Write": 4,
    "Create": 5,
    "Delete": 6,
    "Describe": 8,
    "DescribeConfigs": 10,
}
_LITERAL, _PREFIXED, _ALLOW = 3, 4, 3
_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SECURE:SASL_SSL",
    "auto.create.topics.enable": "false",
    "message.max.bytes": 16 * 2**20,
    "replica.fetch.max.bytes": 16 * 2**20,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 500,
    "offsets.topic.num.partitions": 2,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "log.cleaner.backoff.ms": 500,
    "log.cleaner.dedupe.buffer.size": 8 * 2**20,
    "log.index.size.max.bytes": 2**18,
    "num.io.threads": 4,
    "num.network.threads": 2,
    # A killed broker cannot register again until its old session has run out.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4000,
}


class KafkaBroker:
    """A broker that is its own controller. Its records survive a restart.

    Entering it starts it. `settings` are added to its server.properties. A benchmark asks for
    `full_speed`, which sets the JVM up as in production.
    """

    name = "kafka"

    def __init__(self, folder, settings=None, *, full_speed=False):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.controller = f"127.0.0.1:{free_port()}"
        self.settings = {
            **_SETTINGS,
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.controller}",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{self.controller}",
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": folder / "data",
            **(settings or {}),
        }
        self._tuning = _FULL_SPEED if full_speed else _QUICK_START
        self._java_options = [*_JVM, "-cp", kafka_classpath()]
        self._properties = folder / "server.properties"
        self._format_options = []
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    def add_proxy(self, name):
        """Before it starts, give it a listener whose clients are all sent through a proxy."""
        proxy = Proxy(free_port(), free_port())
        self.settings["listeners"] += f",{name}://127.0.0.1:{proxy.target}"
        self.settings["advertised.listeners"] += f",{name}://127.0.0.1:{proxy.port}"
        self.settings["listener.security.protocol.map"] += f",{name}:PLAINTEXT"
        return proxy

    async def start(self):
        self.launch()
        await asyncio.to_thread(self.wait_until_ready)

    async def stop(self):
        await self._process.stop()

    async def restart(self):
        self.kill()
        await self.start()

    def kill(self):
        if self._process:
            self._process.kill()

    def pause(self):
        self._process.signal(signal.SIGSTOP)

    def resume(self):
        self._process.signal(signal.SIGCONT)

    def format(self):
        self.folder.mkdir(exist_ok=True)
        self._write_settings()
        tool = ["kafka.tools.StorageTool", "format", "-t", _CLUSTER_ID, "-c", self._properties]
        _run_quietly("java", *_QUICK_START, *self._java_options, *tool, *self._format_options)

    def launch(self):
        self.kill()
        self._write_settings()
        command = ["java", *self._tuning, *self._java_options, "kafka.Kafka", self._properties]
        env = clean_environment(self.folder)
        self._process = Process(command, self.folder / "kafka.log", env=env, cwd=self.folder)

    def wait_until_ready(self):
        deadline = time.monotonic() + _START_TIMEOUT
        while not self._process.has_printed(_READY):
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(f"Kafka did not start:\n{self._process.output}")
            time.sleep(0.05)

    def _write_settings(self):
        self._properties.write_text("".join(f"{k}={v}\n" for k, v in self.settings.items()))

    def __enter__(self):
        self.format()
        self.launch()
        self.wait_until_ready()
        return self

    def __exit__(self, *exc_info):
        self.kill()


class KafkaCluster:
    """Three `brokers`, of which any one may be down. `routes` are ways in that a test can break."""

    name = "kafka"

    def __init__(self, folder, settings=None, *, routes=0):
        replicated = {
            "auto.create.topics.enable": "true",  # As Kafka has it by default.
            "offsets.topic.replication.factor": 3,
            "replica.lag.time.max.ms": 5000,
            **(settings or {}),
        }
        self.brokers = [KafkaBroker(folder / f"broker-{n}", replicated) for n in (1, 2, 3)]
        self.address = ",".join(broker.address for broker in self.brokers)
        voters = ",".join(f"{n}@{b.controller}" for n, b in enumerate(self.brokers, 1))
        for number, broker in enumerate(self.brokers, 1):
            broker.settings |= {"node.id": number, "controller.quorum.voters": voters}
        self.routes = [Route(b.add_proxy(f"ROUTE{n}") for b in self.brokers) for n in range(routes)]

    async def layout(self):
        """Each topic's partitions, as a plain admin client describes them."""

        async def ask_any_broker():
            with suppress(KafkaError):
                async with admin_of(self) as admin:
                    return await admin.describe_topics()

        return {topic["topic"]: topic["partitions"] for topic in await eventually(ask_any_broker)}

    async def leader_of(self, topic):
        """The broker that leads most of a topic."""
        return self.brokers[mode(part["leader"] for part in (await self.layout())[topic]) - 1]

    async def is_in_sync(self):
        await asyncio.sleep(0.5)
        topics = (await self.layout()).values()
        return all(len(part["isr"]) == len(part["replicas"]) for parts in topics for part in parts)

    def __enter__(self):
        try:
            # None is ready until a majority is up, so all are launched before any is awaited.
            for step in (KafkaBroker.format, KafkaBroker.launch, KafkaBroker.wait_until_ready):
                for broker in self.brokers:
                    step(broker)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        for broker in self.brokers:
            broker.kill()


class SecureKafkaBroker(KafkaBroker):
    """`address` takes SCRAM-SHA-256 and -512 over TLS, and `admin_address` takes anyone.

    `username` may do anything. The `guests`, with the same password, may do what `allow` grants.
    """

    username = "calf"
    guests = ("guest", "agent", "tool", "caller", "staging", "production", "old-agent", "auditor")
    guests += ("web-agent", "web-tool", "web-server")
    password = "correct-horse"

    def __init__(self, folder, settings=None):
        super().__init__(folder)
        self.admin_address, self.address = self.address, f"127.0.0.1:{free_port()}"
        self.certificate = folder / "broker.pem"
        self._keystore = folder / "broker.p12"
        for listeners in ("listeners", "advertised.listeners"):
            self.settings[listeners] += f",SECURE://{self.address}"
        self.settings |= {
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": self._keystore,
            "ssl.keystore.password": self.password,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": f"User:ANONYMOUS;User:{self.username}",
        }
        for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
            self.settings[f"listener.name.secure.{mechanism.lower()}.sasl.jaas.config"] = (
                "org.apache.kafka.common.security.scram.ScramLoginModule required;"
            )
            for user in (self.username, *self.guests):
                credential = f"{mechanism}=[name={user},password={self.password}]"
                self._format_options += ["--add-scram", credential]
        self.settings |= settings or {}

    def ssl_context(self):
        """A client's context that trusts this broker's certificate."""
        return ssl.create_default_context(cafile=self.certificate)

    async def allow(self, user, grants):
        """Grant each `(operation, "topic" or "group", name)`. A name ending in * is a prefix."""
        client = AIOKafkaClient(bootstrap_servers=self.admin_address)
        await client.bootstrap()
        try:
            for operation, kind, name in grants:
                pattern = _PREFIXED if name.endswith("*") else _LITERAL
                resource = _RESOURCES[kind], name.rstrip("*"), pattern
                right = f"User:{user}", "*", _OPERATIONS[operation], _ALLOW
                response = await client.send(1, CreateAclsRequest(*resource, *right))
                assert response.creation_responses[0][0] == 0, response
        finally:
            await client.close()

    def format(self):
        super().format()
        store = ["-keystore", self._keystore, "-storepass", self.password, "-alias", "broker"]
        subject = ["-dname", "CN=127.0.0.1", "-ext", "SAN=ip:127.0.0.1"]
        _run_quietly("keytool", "-genkeypair", "-keyalg", "EC", *subject, *store)
        _run_quietly("keytool", "-exportcert", "-rfc", "-file", self.certificate, *store)


def _run_quietly(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}"
