//! Pairs the rows of two tables, judges them on all cores, and reports the first of each kind.

use foldhash::HashMap;
use itertools::Itertools;
use rayon::prelude::*;
use samemodel_base::fault::{Code, Result};
use samemodel_base::names::counted;

use super::answer::{Figures, Judge};
use super::terms::Terms;
use crate::judge;
use crate::predictions::{Strings, Table};
use crate::report::{Entry, Finding, Report, Status, Step, Verdict};

/// Rows of each status that get an entry. The rest are only counted.
const ENTRIES: usize = 1000;
/// How many differing answers are described in findings.
const WORDED: usize = 20;
const ROWS_PER_TASK: usize = 4096;

/// A row of the expected table, of the output, or of both.
type Link = [Option<usize>; 2];

#[derive(Default)]
struct Tally {
    /// For each status, the number of rows that have it and the first few of them.
    rows: HashMap<Status, (u64, Vec<Link>)>,
    figures: Figures,
}

impl Tally {
    fn add(&mut self, status: Status, count: u64, links: impl IntoIterator<Item = Link>) {
        let (total, first) = self.rows.entry(status).or_default();
        *total += count;
        first.extend(links.into_iter().take(ENTRIES - first.len()));
    }

    fn merged(mut self, later: Self) -> Self {
        self.figures.merge(&later.figures);
        later.rows.into_iter().for_each(|(status, (count, links))| self.add(status, count, links));
        self
    }

    fn of(&self, status: Status) -> (u64, &[Link]) {
        self.rows.get(&status).map_or((0, &[]), |(count, links)| (*count, links))
    }
}

struct Comparison<'a> {
    tables: [&'a Table; 2],
    ids: Option<[&'a Strings; 2]>,
    judge: Judge<'a>,
    terms: &'a Terms<'a>,
}

pub fn compare(tables: [&Table; 2], terms: &Terms, report: &mut Report) -> Result<()> {
    let [expected, actual] = tables.map(|table| table.ids.as_ref());
    if expected.is_some() != actual.is_some() {
        let message = "Only one of the files has ids. If that is meant, --ignore id compares the answers by position.";
        report.findings.push(Finding::different(Code::Ids, message));
    }
    let judge = Judge::new(tables, terms)?;
    let comparison = Comparison { tables, ids: expected.zip(actual).map(Into::into), judge, terms };
    let links = comparison.links();
    let tasks = links.par_chunks(ROWS_PER_TASK).map(|links| comparison.tally(links));
    let tally = tasks.try_reduce(Tally::default, |earlier, later| Ok(earlier.merged(later)))?;

    comparison.list(&tally, report)?;
    report.findings.extend(comparison.differences(&tally)?);
    report.findings.extend(comparison.unpaired(&tally));
    report.findings.extend(comparison.order(&links));
    report.findings.extend(super::metadata::compare(tables, terms)?);
    report.findings.extend(super::doubts::units(tables, terms));
    if report.findings.iter().all(|finding| finding.verdict != Some(Verdict::Different)) {
        report.findings.extend(super::doubts::of_agreement(tables, &tally.figures, terms)?);
    }
    report.findings.extend(comparison.notes(&tally)?);
    Ok(())
}

impl Comparison<'_> {
    /// In the expected order, and then the rows that only the output has.
    fn links(&self) -> Vec<Link> {
        let lengths = self.tables.map(Table::len);
        let Some([expected, actual]) = self.ids else {
            return (0..lengths[0].max(lengths[1])).map(|row| lengths.map(|it| (row < it).then_some(row))).collect();
        };
        let in_place = expected.iter().zip(actual.iter()).take_while(|(ours, theirs)| ours == theirs).count();
        let mut unpaired: HashMap<_, _> = actual.iter().zip(0..).skip(in_place).collect();
        let partner = |row| if row < in_place { Some(row) } else { unpaired.remove(expected.get(row)) };
        let mut links = (0..lengths[0]).map(partner).enumerate().map(|(row, it)| [Some(row), it]).collect_vec();
        links.extend(unpaired.into_values().sorted().map(|row| [None, Some(row)]));
        links
    }

    fn id(&self, link: Link) -> Option<&str> {
        self.ids.as_ref()?.iter().zip(link).find_map(|(ids, row)| Some(ids.get(row?)))
    }

    fn name(&self, link: Link) -> String {
        self.id(link).map_or_else(|| format!("row {}", link[0].or(link[1]).unwrap_or_default() + 1), str::to_owned)
    }

    /// The keys of an object can be read as ids or as fields, so `--ignore` may name one.
    fn is_ignored(&self, link: Link) -> bool {
        self.tables.iter().any(|table| table.is_keyed())
            && self.id(link).is_some_and(|id| self.terms.selection.ignores(id))
    }

    fn tally(&self, links: &[Link]) -> Result<Tally> {
        self.terms.progress.check_not_cancelled()?;
        let mut tally = Tally::default();
        for &link in links {
            let status = match link {
                _ if self.is_ignored(link) => Status::Ignored,
                [Some(expected), Some(actual)] => {
                    let outcome = self.judge.rows([expected, actual], self.id(link), false)?;
                    tally.figures.merge(&outcome.figures);
                    outcome.status
                }
                [Some(_), None] => Status::Missing,
                [None, _] => Status::Extra,
            };
            tally.add(status, 1, [link]);
        }
        Ok(tally)
    }

    fn list(&self, tally: &Tally, report: &mut Report) -> Result<()> {
        let listed = tally.rows.iter().flat_map(|(&status, (_, links))| links.iter().map(move |&link| (link, status)));
        for (link, status) in listed.sorted_by_key(|(link, _)| (link[0].is_none(), *link)) {
            let [source, export] = link.map(|row| row.map(|_| self.name(link)));
            let mut stats = None;
            if let ([Some(expected), Some(actual)], Status::Close | Status::Different) = (link, status) {
                let Figures { numbers, failed, values, .. } =
                    self.judge.rows([expected, actual], self.id(link), false)?.figures;
                stats = numbers.values_differ.then(|| judge::stats(&numbers, &[values], self.terms.tolerance));
                // Cleared, since these statistics would cover only the numbers that differ.
                stats.iter_mut().for_each(|it| (it.mismatched, it.first_index, it.cosine) = (failed, None, None));
            }
            let via = (status == Status::Equivalent).then_some(Step::Cast).into_iter().collect();
            report.entries.push(Entry {
                source,
                sources: Vec::new(),
                export,
                shard: None,
                status,
                via,
                cause: None,
                stats,
                quantized: None,
                passes_with: None,
                kind: None,
            });
        }
        for (&status, (count, links)) in &tally.rows {
            report.count_unlisted(status, count - links.len() as u64);
        }
        Ok(())
    }

    fn in_words(&self, link: Link) -> Result<String> {
        let outcome = self.judge.rows(link.map(Option::unwrap_or_default), self.id(link), true)?;
        Ok(format!("{:.80}: {}", self.name(link), outcome.remark))
    }

    fn differences(&self, tally: &Tally) -> Result<Vec<Finding>> {
        let (count, links) = tally.of(Status::Different);
        let summary = format!("{count} of {} differ.", counted(self.tables[0].len(), "answer"));
        let summary = (count > 1).then(|| Ok(Finding::different(Code::Answers, summary)));
        let first =
            links.iter().take(WORDED).map(|&link| Ok(Finding::different(Code::Different, self.in_words(link)?)));
        summary.into_iter().chain(first).collect()
    }

    fn unpaired(&self, tally: &Tally) -> impl Iterator<Item = Finding> {
        let kinds = [(Status::Missing, "missing from the output"), (Status::Extra, "only in the output")];
        kinds.into_iter().filter(|(status, _)| tally.of(*status).0 > 0).map(|(status, fault)| {
            let (count, links) = tally.of(status);
            let first = links.iter().take(6).map(|&link| format!("{:.80}", self.name(link))).join(", ");
            let rest = if count > 6 { format!(" and {} more", count - 6) } else { String::new() };
            Finding::different(status.code(), format!("{} {fault}: {first}{rest}", counted(count, "row")))
        })
    }

    fn order(&self, links: &[Link]) -> Option<Finding> {
        let paired = links.iter().filter(|link| link.iter().all(Option::is_some) && !self.is_ignored(**link));
        let (&before, &after) = paired.tuple_windows().find(|(before, after)| before[1] > after[1])?;
        let message = format!(
            "The ids are in another order: {:.80} came before {:.80}, and now comes after it. Turn off shuffling, or \
             sort the rows of both files.",
            self.name(before),
            self.name(after)
        );
        Some(Finding::different(Code::Order, message))
    }

    fn notes(&self, tally: &Tally) -> Result<Vec<Finding>> {
        let pairing = if self.ids.is_some() { self.terms.id_field.name() } else { "position" };
        let values = counted(tally.figures.values, "value");
        let mut notes =
            vec![Finding::note(Code::Rows, format!("Rows were paired by {pairing}, and {values} compared."))];
        if let (count, [first, ..]) = tally.of(Status::Equivalent) {
            let (rows, example) = (counted(count, "row"), self.in_words(*first)?);
            notes.push(Finding::note(
                Code::Steps,
                format!("Equal numbers are spelled differently in {rows}, such as {example}."),
            ));
        }
        if tally.figures.numbers.values_differ && tally.figures.hopeless == 0 {
            let smallest = judge::at_least(tally.figures.numbers.max_absolute);
            let message = format!("The smallest tolerance that would pass these values is --atol {smallest}.");
            notes.push(Finding::note(Code::Tolerance, message));
        }
        Ok(notes)
    }
}
