//! The chart: a pair of bars for each row that has a peer, each pair on a scale of its own.

use crate::report::{Figure, Row, rounded};

const WIDTH: usize = 860;
const ROW_HEIGHT: usize = 48;
const BARS_START: f64 = 255.0;
const BARS_WIDTH: f64 = 380.0;

/// Shows only the headline rows, if there are any.
pub fn draw(rows: &[Row], conditions: &str) -> String {
    let has_headline = rows.iter().any(|row| row.group == "headline");
    let shown = rows.iter().filter(|row| row.group == "headline" || !has_headline);
    let pairs: Vec<String> = shown.filter_map(|row| Some(pair(row, row.peer.as_ref()?))).collect();
    let height = pairs.len() * ROW_HEIGHT + 44;
    let place = |(index, pair)| format!("<g transform='translate(0 {})'>{pair}</g>\n", 12 + index * ROW_HEIGHT);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}' \
         font-family='sans-serif' font-size='13' fill='#1f2328'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{}\
         <text x='12' y='{}' font-size='11' fill='#59636e'>{}</text>\n</svg>\n",
        pairs.iter().enumerate().map(place).collect::<String>(),
        height - 12,
        conditions.replace('&', "&amp;").replace('<', "&lt;"),
    )
}

fn pair(row: &Row, peer: &Figure) -> String {
    let (name, unit) = row.metric.name_and_unit();
    let better = if row.metric.more_is_better() { "more" } else { "less" };
    let scale = BARS_WIDTH / row.ours.most.max(peer.most).max(f64::MIN_POSITIVE);
    let bar = |figure: &Figure, top: u32, colour: &str| {
        let [least, most] = [figure.least, figure.most].map(|value| BARS_START + value * scale);
        format!(
            "<rect x='{BARS_START}' y='{top}' width='{:.1}' height='16' fill='{colour}'/>\
             <path d='M{least:.1} {}H{most:.1}' stroke='#1f2328'/>\
             <text x='{:.1}' y='{}'>{} {unit}, {}</text>",
            figure.median * scale,
            top + 8,
            most + 6.0,
            top + 13,
            rounded(figure.median),
            figure.label,
        )
    };
    format!(
        "<text x='12' y='13' font-weight='bold'>{}</text>\
         <text x='12' y='31' fill='#59636e'>{name}; {better} is better</text>{}{}",
        row.title,
        bar(&row.ours, 0, "#2f81f7"),
        bar(peer, 18, "#afb8c1"),
    )
}
