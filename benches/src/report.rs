//! Medians and their spread, as a Markdown table and as JSON.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use outbox_tests::environment;
use serde::Serialize;

use crate::cases::{Case, Target};
use crate::metric::{Metric, Sample};
use crate::{chart, debezium};

#[derive(Serialize)]
pub struct Report {
    cpu: String,
    cores: usize,
    postgresql: u32,
    debezium_java: PathBuf,
    profile: String,
    scale: f64,
    runs: u32,
    rows: Vec<Row>,
    samples: Vec<Samples>,
}

#[derive(Serialize)]
pub struct Row {
    case: &'static str,
    pub group: &'static str,
    pub title: &'static str,
    pub metric: Metric,
    unit: &'static str,
    pub ours: Figure,
    pub peer: Option<Figure>,
    ratio: Option<f64>,
    target: Option<Target>,
    met: Option<bool>,
}

#[derive(Serialize)]
pub struct Figure {
    pub label: &'static str,
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

/// All that was measured, also what no row shows.
#[derive(Serialize)]
struct Samples {
    case: &'static str,
    ours: Vec<Sample>,
    peer: Vec<Sample>,
}

impl Figure {
    fn of(label: &'static str, samples: &[Sample], metric: Metric) -> Option<Self> {
        let mut values: Vec<f64> = samples.iter().map(|sample| sample[&metric]).collect();
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        Some(Self { label, median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), least, most })
    }
}

impl Row {
    fn new(case: &Case, metric: Metric, target: Option<Target>, ours: &[Sample], theirs: &[Sample]) -> Self {
        let ours = Figure::of(case.ours.label, ours, metric).expect("at least one run");
        let peer = case.peer.as_ref().and_then(|peer| Figure::of(peer.label, theirs, metric));
        let ratio = peer.as_ref().map(|peer| ours.median / peer.median);
        let met = target.and_then(|target| match target {
            Target::Times(times) => {
                ratio.map(|ratio| if metric.more_is_better() { ratio >= times } else { ratio <= times })
            }
            Target::Below(limit) => Some(ours.median < limit),
            Target::Above(limit) => Some(ours.median > limit),
        });
        let (Case { name, group, title, .. }, (_, unit)) = (case, metric.name_and_unit());
        Self { case: name, group, title, metric, unit, ours, peer, ratio, target, met }
    }
}

impl Report {
    pub fn new(scale: f64, runs: u32) -> Self {
        let cpus = fs::read_to_string("/proc/cpuinfo").unwrap();
        let model = cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        Self {
            cpu: model.unwrap_or(std::env::consts::ARCH).to_owned(),
            cores: std::thread::available_parallelism().unwrap().get(),
            postgresql: environment::major(),
            debezium_java: debezium::newest_java(),
            profile: environment::profile(),
            scale,
            runs,
            rows: Vec::new(),
            samples: Vec::new(),
        }
    }

    pub fn add(&mut self, case: &Case, ours: Vec<Sample>, peer: Vec<Sample>) {
        for &(metric, target) in &case.rows {
            let row = Row::new(case, metric, target, &ours, &peer);
            eprintln!("{row}");
            self.rows.push(row);
        }
        self.samples.push(Samples { case: case.name, ours, peer });
    }

    pub fn save(&self, folder: &Path) {
        fs::create_dir_all(folder).expect("create the folder for the results");
        fs::write(folder.join("results.json"), serde_json::to_string_pretty(self).unwrap() + "\n").unwrap();
        fs::write(folder.join("chart.svg"), chart::draw(&self.rows, &self.conditions())).unwrap();
    }

    fn conditions(&self) -> String {
        let Self { cpu, cores, postgresql, profile, scale, runs, .. } = self;
        format!(
            "{cores} cores of {cpu}, PostgreSQL {postgresql}, {profile} build, scale {scale}; median and range of {runs}"
        )
    }
}

/// Three significant digits, with thousands set apart.
pub fn rounded(value: f64) -> String {
    let magnitude = if value.is_normal() { value.abs().log10().floor() as i32 } else { 2 };
    if magnitude < 3 {
        return format!("{value:.*}", (2 - magnitude).min(3) as usize);
    }
    let step = 10f64.powi(magnitude - 2);
    let mut text = format!("{:.0}", (value / step).round() * step);
    for index in (usize::from(value < 0.0) + 1..text.len() - 2).rev().step_by(3) {
        text.insert(index, ',');
    }
    text
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({} to {})", rounded(self.median), rounded(self.least), rounded(self.most))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, unit) = self.metric.name_and_unit();
        let peer = self.peer.as_ref().map_or(String::new(), |peer| format!("{}: {peer}", peer.label));
        let ratio = self.ratio.map_or(String::new(), |ratio| format!("{ratio:.2}x"));
        let target = self.target.map_or(String::new(), |target| match target {
            Target::Times(times) => format!("{} {times:.2}x", if self.metric.more_is_better() { "≥" } else { "≤" }),
            Target::Below(limit) => format!("< {limit}"),
            Target::Above(limit) => format!("> {limit}"),
        });
        let met = self.met.map_or("", |met| if met { ", met" } else { ", missed" });
        write!(f, "| {} | {name}, {unit} | {} | {peer} | {ratio} | {target}{met} |", self.title, self.ours)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}\n", self.conditions())?;
        writeln!(f, "| Case | Measure | outbox | Against | Ratio | Target |\n|---|---|---|---|---|---|")?;
        self.rows.iter().try_for_each(|row| writeln!(f, "{row}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        let texts = [0.0, 0.5, 12.345, 134.4, 1234.0, 134_499.0, 2_345_678.0, -123_400.0].map(rounded);
        assert_eq!(texts, ["0", "0.500", "12.3", "134", "1,230", "134,000", "2,350,000", "-123,000"]);
    }

    #[test]
    fn a_target_is_judged_on_medians_in_the_metrics_direction() {
        let case = &crate::cases::all()[0];
        let met = |metric, times| {
            let samples =
                |values: &[f64]| values.iter().map(|&value| Sample::from([(metric, value)])).collect::<Vec<_>>();
            Row::new(case, metric, Some(Target::Times(times)), &samples(&[90.0, 1.0, 8.0]), &samples(&[1.0, 3.0])).met
        };
        assert_eq!([met(Metric::Delivered, 4.0), met(Metric::Delivered, 4.1)], [Some(true), Some(false)]);
        assert_eq!([met(Metric::Cpu, 4.0), met(Metric::Cpu, 3.9)], [Some(true), Some(false)]);
    }
}
