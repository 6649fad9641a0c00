"""Making the history's SQLite database."""

import sqlite3
from contextlib import closing
from pathlib import Path


def create_database(path: Path) -> None:
    """Run Prefect's migrations in memory, and store the result as `path`, whole or not at all.

    Left to itself, Prefect hands each of their thousands of statements to another thread and to the disk.
    """
    from alembic.runtime.environment import EnvironmentContext
    from alembic.script import ScriptDirectory
    from prefect.server.database import provide_database_interface
    from prefect.server.database.alembic_commands import alembic_config
    from sqlalchemy import create_engine

    database, config = provide_database_interface(), alembic_config()
    scripts = ScriptDirectory.from_config(config)
    scripts.version_locations = [database.orm.versions_dir]
    migrations = EnvironmentContext(config, scripts, fn=lambda now, _: scripts._upgrade_revs("head", now))
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(":memory:")) as memory:
        with create_engine("sqlite://", creator=lambda: memory).connect() as connection, migrations:
            migrations.configure(
                connection, target_metadata=database.Base.metadata, transaction_per_migration=True
            )
            migrations.run_migrations()
            connection.commit()
        memory.execute("VACUUM INTO ?", [str(draft)])
    draft.replace(path)
