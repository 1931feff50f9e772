"""Brings the database of an earlier format to today's, in one transaction."""

import sqlite3

# Each is run on today's tables, which have been filled from those called old_NAME.
STEPS = {
    1: """
        UPDATE models SET rival = parent WHERE id IN (SELECT id FROM old_models WHERE offered);
        UPDATE reviews SET shape = json_insert(shape, '$.pass_means', json('[]'));
        UPDATE rows SET rejections = json_array(json(texts)) WHERE rejected AND texts NOT NULL;
        UPDATE changes SET rejections = json_array(json(texts)) WHERE rejected AND texts NOT NULL;
        UPDATE reviews SET digest = (SELECT digest FROM sheets WHERE id = sheet);
        -- Its check was weaker, and gave no scores.
        UPDATE rows SET stale = 2 WHERE texts NOT NULL AND NOT approved;
        UPDATE changes SET stale = 2 WHERE texts NOT NULL;
        -- Its rules did not apply to a sheet's own texts.
        UPDATE rows SET stale = 1
            WHERE texts IS NULL AND filled AND review IN (SELECT id FROM reviews WHERE rules != '{}');
    """,
}


def migrate(connection: sqlite3.Connection, schema: str, version: int, current: int) -> None:
    """SQLite cannot alter a key or a generated column, so every table is made anew, and takes the columns it has."""

    def names(kind: str, of: sqlite3.Connection = connection) -> list[str]:
        query = "SELECT name FROM sqlite_master WHERE type = ? AND name NOT LIKE 'sqlite%'"
        return [name for (name,) in of.execute(query, [kind])]

    def columns(table: str, of: sqlite3.Connection = connection) -> set[str]:
        return {name for (name,) in of.execute("SELECT name FROM pragma_table_info(?)", [table])}

    (today := sqlite3.connect(":memory:")).executescript(schema)
    tables = [name for name in names("table", today) if columns(name)]
    script = [f"DROP INDEX {name};" for name in names("index", today) if name in names("index")]
    script += [*(f"ALTER TABLE {name} RENAME TO old_{name};" for name in tables), schema]
    for name in tables:
        shared = ", ".join(sorted(columns(name) & columns(name, today)))
        script.append(f"INSERT OR REPLACE INTO {name} ({shared}) SELECT {shared} FROM old_{name};")
    script += [STEPS[each] for each in range(version, current)]
    script += [f"DROP TABLE old_{name};" for name in tables]
    today.close()
    connection.executescript("\n".join(["BEGIN IMMEDIATE;", *script, f"PRAGMA user_version = {current}; COMMIT;"]))
