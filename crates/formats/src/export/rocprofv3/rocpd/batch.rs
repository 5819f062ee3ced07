//! Inserts many rows with one statement, which is several times faster than one each.

use rusqlite::{
    Connection, Statement,
    types::{Null, ValueRef},
};

use crate::error::Result;

const BATCH_ROWS: usize = 64;

pub(super) enum Cell {
    Null,
    Integer(i64),
    /// Where it lies in the batch's text.
    Text(usize, usize),
}

pub(super) struct Batch<'a> {
    database: &'a Connection,
    /// The statement up to its rows, and one row with a `?` for each cell.
    head: String,
    row: String,
    width: usize,
    full: Option<Statement<'a>>,
    cells: Vec<Cell>,
    text: Vec<u8>,
}

impl<'a> Batch<'a> {
    /// `columns` are separated by spaces. One that is written `name=VALUE` takes no cell.
    pub fn new(database: &'a Connection, table: &str, columns: &str) -> Self {
        let split = |column| str::split_once(column, '=').unwrap_or((column, "?"));
        let (names, values): (Vec<_>, Vec<_>) = columns.split(' ').map(split).unzip();
        Self {
            database,
            head: format!("INSERT OR FAIL INTO {table} (\"{}\") VALUES ", names.join("\", \"")),
            row: format!("({})", values.join(",")),
            width: values.iter().filter(|value| **value == "?").count(),
            full: None,
            cells: Vec::new(),
            text: Vec::new(),
        }
    }

    pub fn known(&mut self, number: Option<impl Into<u64>>) -> &mut Self {
        self.cells.push(number.map_or(Cell::Null, |number| Cell::Integer(number.into() as i64)));
        self
    }

    pub fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        self.known(Some(number))
    }

    pub fn text(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        let start = self.text.len();
        self.text.extend_from_slice(text.as_ref());
        self.cells.push(Cell::Text(start, self.text.len()));
        self
    }

    pub fn known_text(&mut self, text: Option<impl AsRef<[u8]>>) -> &mut Self {
        match text {
            Some(text) => self.text(text),
            None => self.known(None::<u64>),
        }
    }

    pub fn end_row(&mut self) -> Result<()> {
        if self.cells.len() >= BATCH_ROWS * self.width { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let rows = self.cells.len() / self.width;
        if rows == 0 {
            return Ok(());
        }
        let mut statement = match self.full.take_if(|_| rows == BATCH_ROWS) {
            Some(statement) => statement,
            None => {
                self.database.prepare(&(self.head.clone() + &vec![&*self.row; rows].join(",")))?
            }
        };
        for (cell, place) in self.cells.drain(..).zip(1usize..) {
            match cell {
                Cell::Null => statement.raw_bind_parameter(place, Null),
                Cell::Integer(number) => statement.raw_bind_parameter(place, number),
                Cell::Text(start, end) => {
                    statement.raw_bind_parameter(place, ValueRef::Text(&self.text[start..end]))
                }
            }?;
        }
        statement.raw_execute()?;
        self.text.clear();
        self.full = (rows == BATCH_ROWS).then_some(statement);
        Ok(())
    }
}
