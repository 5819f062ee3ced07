//! Tables with aligned columns.

use std::fmt;

use super::printable;

/// A table for a terminal. Its cells are made [`printable`], and an empty one shows as `-`.
pub struct Table {
    right_aligned: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// A heading that starts with `>` aligns its column to the right, as numbers are.
    pub fn new(headings: &[&str]) -> Self {
        Self {
            right_aligned: headings.iter().map(|heading| heading.starts_with('>')).collect(),
            rows: vec![headings.iter().map(|h| h.trim_start_matches('>').into()).collect()],
        }
    }

    /// Adds a row, with a cell for each heading.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let shown = |cell: &str| if cell.is_empty() { "-".into() } else { printable(cell).into() };
        self.rows.push(cells.into_iter().map(|cell| shown(cell.as_ref())).collect());
    }

    /// Whether it has only its headings.
    pub fn is_empty(&self) -> bool {
        self.rows.len() == 1
    }

    /// The characters that a line spends before the last column.
    pub fn last_column_offset(&self) -> usize {
        self.widths().iter().rev().skip(1).map(|width| width + GAP.len()).sum()
    }

    fn widths(&self) -> Vec<usize> {
        let width = |column| {
            let cells = self.rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell: &String| cell.chars().count()).max().unwrap_or(0)
        };
        (0..self.right_aligned.len()).map(width).collect()
    }
}

const GAP: &str = "  ";

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths = self.widths();
        for row in &self.rows {
            let mut line = String::new();
            for ((cell, width), &right) in row.iter().zip(&widths).zip(&self.right_aligned) {
                let padding = " ".repeat(width - cell.chars().count());
                line.extend(if right { [&padding, cell, GAP] } else { [cell, &padding, GAP] });
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up() {
        let mut table = Table::new(&["NAME", ">TIME", "NOTE"]);
        table.row(["a\n", "1.00 µs", ""]);
        assert_eq!(table.to_string(), "NAME     TIME  NOTE\na\\n   1.00 µs  -\n");
        assert_eq!(table.last_column_offset(), 15);
    }
}
