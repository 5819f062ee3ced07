//! Runs exports, and the programs that read them.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use hsatrace_formats::{
    Error, Records,
    export::{Request, Selection},
    import,
};
use hsatrace_trace::Record;
use serde_json::Value;
use tempfile::TempDir;

pub type Warnings = Result<Vec<String>, Error>;
pub type ToDirectory = fn(Request<'_>, &Path) -> Warnings;

pub struct Exported {
    directory: TempDir,
    pub warnings: Vec<String>,
}

impl Exported {
    pub fn within(
        window: Selection,
        inputs: &[Vec<Record>],
        write: impl FnOnce(Request<'_>, &Path) -> Warnings,
    ) -> Self {
        let directory = TempDir::new().unwrap();
        let open = |input: &Vec<_>| Ok(Box::new(input.clone().into_iter().map(Ok)) as Records);
        let request =
            Request { inputs: &mut inputs.iter().map(open), window, progress: &|_, _| {} };
        Self { warnings: write(request, directory.path()).unwrap(), directory }
    }

    pub fn directory(inputs: &[Vec<Record>], write: ToDirectory) -> Self {
        Self::within(Selection::default(), inputs, write)
    }

    /// The file is called `trace`.
    pub fn file(
        inputs: &[Vec<Record>],
        write: fn(Request<'_>, &mut dyn Write) -> Warnings,
    ) -> Self {
        Self::within(Selection::default(), inputs, |request, directory| {
            let mut bytes = Vec::new();
            let warnings = write(request, &mut bytes);
            fs::write(directory.join("trace"), bytes)?;
            warnings
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(self.path("")).unwrap().flatten().map(name).collect();
        names.sort();
        names
    }

    /// Runs a reader in the export's directory. Returns its stdout and its stderr.
    #[track_caller]
    pub fn read_with(&self, program: &str, arguments: &[&str]) -> (String, String) {
        let tools = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/tools");
        let arguments = arguments.iter().map(|text| text.replace("TOOLS", tools.to_str().unwrap()));
        let output = Command::new(program).args(arguments).current_dir(self.path("")).output();
        let output = output.unwrap_or_else(|error| panic!("{program}: {error}"));
        let [out, errors] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        assert!(output.status.success(), "{program}: {errors}");
        (out, errors)
    }

    /// The rows of each query. The trace processor must have counted no error.
    #[track_caller]
    pub fn perfetto<const N: usize>(&self, name: &str, queries: [&str; N]) -> [Value; N] {
        json_lines(
            &self.read_with("node", &[&["TOOLS/perfetto-query", name], &queries[..]].concat()).0,
        )
    }

    #[track_caller]
    pub fn duckdb<const N: usize>(&self, queries: [&str; N]) -> [Value; N] {
        json_lines(
            &self.read_with("python3", &[&["TOOLS/duckdb_query.py"], &queries[..]].concat()).0,
        )
    }

    /// The rows of `SELECT columns rest`.
    #[track_caller]
    pub fn sqlite(&self, name: &str, columns: &str, rest: &str) -> Value {
        let query = format!("SELECT json_array({columns}) {rest}");
        let rows = self.read_with("sqlite3", &[name, &query]).0;
        rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()).collect()
    }
}

fn json_lines<const N: usize>(text: &str) -> [Value; N] {
    let lines: Vec<_> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    lines.try_into().unwrap()
}

pub fn imported(path: &Path) -> Result<Vec<Record>, Error> {
    import::open(path)?.collect()
}

/// The named fields of each record of a kind, as `dump` prints them.
pub fn fields(records: &[Record], kind: &str, names: &str) -> Vec<Value> {
    let records = records.iter().map(|record| serde_json::to_value(record).unwrap());
    let pick = |record: Value| names.split(' ').map(|name| record[name].clone()).collect();
    records.filter(|record| record["kind"] == kind).map(pick).collect()
}
