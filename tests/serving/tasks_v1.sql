BEGIN TRANSACTION;
CREATE TABLE tasks (
    id TEXT PRIMARY KEY,
    solution TEXT NOT NULL,
    work INTEGER NOT NULL REFERENCES work
) WITHOUT ROWID;
INSERT INTO "tasks" VALUES('cut-short','sum',2);
INSERT INTO "tasks" VALUES('done','sum',1);
CREATE TABLE work (
    number INTEGER PRIMARY KEY,
    key TEXT,
    status TEXT NOT NULL,
    starts INTEGER NOT NULL DEFAULT 0,
    definition TEXT NOT NULL,
    submission TEXT NOT NULL,
    outcome TEXT
);
INSERT INTO "work" VALUES(1,'a','completed',1,'double','{"solution":{"name":"sum","definition":"double","author":"tests","spec":{"language":"python","target_hardware":["any"],"entry_point":"main.py::run","dependencies":[],"binding":null,"compile_options":null},"sources":[{"path":"main.py","content":"import torch\ndef run(x): return x + x"}],"description":null},"workload_uuids":null}','{"traces":[{"definition":"double","workload":{"axes":{"rows":5},"inputs":{},"uuid":"rows5"},"solution":"sum","evaluation":{"status":"PASSED","environment":{"hardware":"Chip","libs":{}},"timestamp":"2026-01-01","log":"","correctness":{"max_relative_error":0.0,"max_absolute_error":0.0,"extra":null},"performance":{"latency_ms":1.0,"reference_latency_ms":0.0,"speedup_factor":2.0},"kernelgauge":null}}],"error":null,"skipped":[]}');
INSERT INTO "work" VALUES(2,'b','running',1,'double','{"solution":{"name":"sum","definition":"double","author":"tests","spec":{"language":"python","target_hardware":["any"],"entry_point":"main.py::run","dependencies":[],"binding":null,"compile_options":null},"sources":[{"path":"main.py","content":"import torch\ndef run(x): return x + x"}],"description":null},"workload_uuids":["rows5"]}',NULL);
CREATE INDEX work_by_key ON work (key);
CREATE INDEX work_by_status ON work (status);
COMMIT;
PRAGMA application_id = 1262974067;
PRAGMA user_version = 1;
