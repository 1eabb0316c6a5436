//! The live view: a table of jobs, and the report of one.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use ratatui::Frame;
use ratatui::crossterm::event::{self, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Alignment, Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Row, Table, TableState, Wrap};

use crate::render::table::{Column, job_columns};
use crate::render::{printable, wants_color};
use crate::summary::JobSummary;
use crate::units;

const REFRESH: Duration = Duration::from_secs(1);
const GAP: usize = 2;
const MAX_COLUMN_WIDTH: usize = 32;
const PAGE: i16 = 15;

struct Screen<'a> {
    socket: &'a Path,
    jobs: Vec<JobSummary>,
    table: TableState,
    /// The open report, and how far it is scrolled.
    report: Option<(String, u16)>,
    trouble: Option<String>,
}

pub fn show(socket: &Path, jobs: Vec<JobSummary>) -> Result<()> {
    let mut screen = Screen {
        socket,
        jobs,
        table: TableState::new().with_selected(0),
        report: None,
        trouble: None,
    };
    ratatui::run(|terminal| {
        let mut refreshed = Instant::now();
        loop {
            terminal.draw(|frame| screen.draw(frame))?;
            if !event::poll(REFRESH.saturating_sub(refreshed.elapsed()))? {
                screen.refresh();
                refreshed = Instant::now();
            } else if event::read()?
                .as_key_press_event()
                .is_some_and(|key| !screen.press(key))
            {
                return Ok(());
            }
        }
    })
}

impl Screen<'_> {
    fn selected(&self) -> Option<&JobSummary> {
        self.jobs.get(self.table.selected()?)
    }

    /// The selection follows its job as the order changes, unless it is at the top.
    fn refresh(&mut self) {
        let followed = self
            .selected()
            .filter(|_| self.table.selected() > Some(0))
            .map(|job| job.job_id.clone());
        match super::jobs(self.socket) {
            Ok(jobs) => (self.jobs, self.trouble) = (jobs, None),
            Err(error) => self.trouble = Some(printable(&format!("{error:#}"))),
        }
        self.table.select(
            self.jobs
                .iter()
                .position(|job| Some(&job.job_id) == followed.as_ref())
                .or(Some(0)),
        );
    }

    /// Returns whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') | KeyCode::Esc => return self.report.take().is_some(),
            KeyCode::Enter => {
                let text = |job| {
                    super::findings(self.socket, job)
                        .unwrap_or_else(|error| printable(&format!("{error:#}")))
                };
                self.report = self
                    .selected()
                    .filter(|_| self.report.is_none())
                    .map(|job| (text(job), 0));
            }
            KeyCode::Up | KeyCode::Char('k') => self.scroll(-1),
            KeyCode::Down | KeyCode::Char('j') => self.scroll(1),
            KeyCode::PageUp => self.scroll(-PAGE),
            KeyCode::PageDown | KeyCode::Char(' ') => self.scroll(PAGE),
            _ => {}
        }
        true
    }

    fn scroll(&mut self, lines: i16) {
        match &mut self.report {
            Some((text, top)) => {
                *top = top
                    .saturating_add_signed(lines)
                    .min(text.lines().count().saturating_sub(1) as u16)
            }
            None => {
                let row = self
                    .table
                    .selected()
                    .unwrap_or(0)
                    .saturating_add_signed(lines.into());
                self.table
                    .select(Some(row.min(self.jobs.len().saturating_sub(1))));
            }
        }
    }

    fn draw(&mut self, frame: &mut Frame) {
        let [head, body, foot] = Layout::vertical([
            Constraint::Length(2),
            Constraint::Fill(1),
            Constraint::Length(1),
        ])
        .areas(frame.area());
        let how_many =
            |test: fn(&JobSummary) -> bool| self.jobs.iter().filter(|job| test(job)).count();
        let held = units::bytes(
            self.jobs
                .iter()
                .filter_map(|job| job.memory_bytes)
                .sum::<u64>() as f64,
        );
        let (growing, suspected) = (
            how_many(JobSummary::is_growing),
            how_many(JobSummary::is_suspected),
        );
        let status = match &self.trouble {
            Some(trouble) => Line::styled(format!("STALE: {trouble}"), colored(Color::Red).bold()),
            None => Line::styled(
                format!(
                    "Jobs: {}, {growing} growing, {suspected} suspected; {held}",
                    self.jobs.len()
                ),
                Style::new().bold(),
            ),
        };
        frame.render_widget(status, head);
        let keys = if self.report.is_some() {
            "↑↓ scroll   q back"
        } else {
            "↑↓ select   Enter findings   q quit"
        };
        frame.render_widget(Line::styled(keys, Style::new().dim()), foot);
        match &self.report {
            Some((text, top)) => frame.render_widget(report(text).scroll((*top, 0)), body),
            None => self.draw_jobs(frame, body),
        }
    }

    fn draw_jobs(&mut self, frame: &mut Frame, area: Rect) {
        let sized =
            |column: Column<JobSummary>| (column.width(&self.jobs).min(MAX_COLUMN_WIDTH), column);
        let mut columns: Vec<_> = job_columns(&self.jobs).into_iter().map(sized).collect();
        for dispensable in (1..10).rev() {
            if columns.iter().map(|(width, _)| width + GAP).sum::<usize>()
                > usize::from(area.width) + GAP
            {
                columns.retain(|(_, column)| column.dispensable != dispensable);
            }
        }
        let row = |text: &dyn Fn(&Column<JobSummary>) -> String| {
            let alignment = |column: &Column<JobSummary>| {
                if column.is_number {
                    Alignment::Right
                } else {
                    Alignment::Left
                }
            };
            Row::new(
                columns
                    .iter()
                    .map(|(_, column)| Line::from(text(column)).alignment(alignment(column))),
            )
        };
        let style = |job: &JobSummary| match (job.is_suspected(), job.is_growing()) {
            (true, _) => colored(Color::Red).bold(),
            (_, true) => colored(Color::Yellow),
            _ => Style::new(),
        };
        let rows = self
            .jobs
            .iter()
            .map(|job| row(&|column| column.show(job)).style(style(job)));
        let table = Table::new(
            rows,
            columns
                .iter()
                .map(|(width, _)| Constraint::Length(*width as u16)),
        )
        .header(row(&|column| column.title.into()).style(Style::new().bold().underlined()))
        .column_spacing(GAP as u16)
        .row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(table, area, &mut self.table);
    }
}

fn colored(color: Color) -> Style {
    if wants_color() {
        Style::new().fg(color)
    } else {
        Style::new()
    }
}

/// The verdict and each finding's first line stand out.
fn report(text: &str) -> Paragraph<'_> {
    let is_heading = |number: usize, line: &str| {
        number == 0 || line.get(3..4) == Some("%") || line.starts_with("Held by")
    };
    let lines = text.lines().enumerate().map(|(number, line)| {
        Line::styled(
            line,
            if is_heading(number, line) {
                Style::new().bold()
            } else {
                Style::new()
            },
        )
    });
    Paragraph::new(lines.collect::<Vec<_>>()).wrap(Wrap { trim: false })
}
