"""Apache Kafka's jars, resolved once with Maven and then cached."""

import fcntl
import subprocess
import tempfile
from pathlib import Path

from harness.isolation import AMBIENT, CACHE
from harness.programs import require

VERSION = AMBIENT.get("CALFKIT_TEST_KAFKA_VERSION", "").strip() or "4.2.1"

_COPY = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
_POM = f"""
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>calfkit</groupId><artifactId>test-broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


def kafka_classpath():
    """Skips the test when Java or Maven is missing, or with CI=true fails it."""
    _require("java")
    jars = CACHE / f"kafka-{VERSION}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "kafka.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.exists():
            _resolve(jars)
    # The first logger on the path wins, and this one is configured by system properties.
    return f"{jars}/slf4j-simple-1.7.36.jar:{jars}/*"


def _resolve(jars):
    _require("mvn")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        Path(scratch, "pom.xml").write_text(_POM)
        command = ["mvn", "--batch-mode", "--quiet", _COPY, "-DoutputDirectory=jars"]
        subprocess.run(command, cwd=scratch, env=AMBIENT, check=True)
        Path(scratch, "jars").rename(jars)


def _require(program):
    require(program, "Apache Kafka", "Install Java 17 and Maven.")
