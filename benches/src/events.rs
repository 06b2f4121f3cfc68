//! The events, as SQL expressions of their number `n`, so that every system gets the same ones.

/// Added to `n` in a payload, to give every number the same width.
const NUMBER_BASE: u64 = 1_000_000_000;

const PROSE: &str = "Two items ship to the address on file by standard post, wrapped as a gift; leave the parcel with \
                     reception if nobody answers, and send the invoice to the billing contact of the account. ";

/// Random bytes that the planner folds into a constant, so that a slice of them costs the writer next to nothing.
pub const NOISE: &str = "
    CREATE TABLE noise AS SELECT string_agg(sha256(int8send(n)), '') AS bytes FROM generate_series(1, 100000) n;
    CREATE FUNCTION noise() RETURNS bytea LANGUAGE sql IMMUTABLE AS $$ SELECT bytes || '' FROM noise $$;";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Jsonb,
    Text,
    Bytea,
    /// A bytea that is random throughout.
    Random,
}

#[derive(Clone)]
pub struct Events {
    pub bytes: usize,
    pub format: Format,
    pub headers: usize,
    pub topics: u64,
    /// A multiple of the number of writers, so that each aggregate has one writer and its order is that of `n`.
    pub aggregates: u64,
}

impl Default for Events {
    fn default() -> Self {
        Self { bytes: 280, format: Format::Json, headers: 0, topics: 1, aggregates: 10_240 }
    }
}

impl Events {
    pub fn is_binary(&self) -> bool {
        matches!(self.format, Format::Bytea | Format::Random)
    }

    pub fn sql_type(&self) -> &'static str {
        match self.format {
            Format::Json => "json",
            Format::Jsonb => "jsonb",
            Format::Text => "text",
            Format::Bytea | Format::Random => "bytea",
        }
    }

    pub fn aggregate_types(&self) -> Vec<String> {
        (0..self.topics).map(|n| if self.topics == 1 { "Order".to_owned() } else { format!("Order{n}") }).collect()
    }

    pub fn aggregate_type(&self) -> String {
        if self.topics == 1 {
            "'Order'".to_owned()
        } else {
            format!("'Order' || n % {} % {}", self.aggregates, self.topics)
        }
    }

    pub fn aggregate_id(&self) -> String {
        format!("'order-' || n % {}", self.aggregates)
    }

    /// The type and the id, as two arguments.
    pub fn aggregate(&self) -> String {
        format!("{}, {}", self.aggregate_type(), self.aggregate_id())
    }

    pub fn headers(&self) -> impl Iterator<Item = (String, String)> {
        (0..self.headers).map(|n| (format!("header_{n}"), format!("the-value-of-header-{n}")))
    }

    /// Text, or bytea if binary. The JSON is spelled as jsonb prints it, and about a quarter is random hex digits.
    pub fn payload(&self) -> String {
        format!("{} || {}", self.head(), self.tail(&format!("(n % {})", self.tails())))
    }

    /// The start of a payload, which has its number.
    pub fn head(&self) -> String {
        self.typed(format!(r#"'{{"n": ' || ({NUMBER_BASE} + n)"#))
    }

    /// How many different tails there are: few enough for a writer to make them beforehand, and too many for any
    /// compressor to see one twice.
    pub fn tails(&self) -> usize {
        (16_000_000 / self.bytes).min(10_240)
    }

    /// The rest of a payload. With the usual aggregates each has its own, so a module that routes by the total keeps
    /// an aggregate in one topic.
    pub fn tail(&self, index: &str) -> String {
        let noise = |bytes: usize| format!("substring(noise() FROM (1 + {index} * 7919 % 2000003)::int FOR {bytes})");
        if self.format == Format::Random {
            return format!("',' || {}", noise(self.bytes - 17));
        }
        let room = self.bytes - r#"{"n": 1000000000, "ref": "", "total": 10000}"#.len();
        let random = self.bytes / 8;
        let (random, rest) = match room.checked_sub(2 * random + r#", "details": "", "customer_id": 10000"#.len()) {
            Some(length) => {
                let details: String = PROSE.chars().cycle().take(length).collect();
                (random, format!(r#"', "details": "{details}", "customer_id": ' || (10000 + {index} % 10000) || '}}'"#))
            }
            None => (room / 2, "'}'".to_owned()),
        };
        let (hex, total) = (format!("encode({}, 'hex')", noise(random)), format!("(10000 + {index} * 7919 % 45000)"));
        self.typed(format!(r#"', "ref": "' || {hex} || '", "total": ' || {total} || {rest}"#))
    }

    /// What the SQL should come to, given the tails.
    pub fn key_and_payload(&self, n: u64, tails: &[Vec<u8>]) -> (String, Vec<u8>) {
        let head = format!(r#"{{"n": {}"#, NUMBER_BASE + n);
        (format!("order-{}", n % self.aggregates), [head.as_bytes(), &tails[n as usize % tails.len()]].concat())
    }

    fn typed(&self, text: String) -> String {
        if self.is_binary() { format!("convert_to({text}, 'UTF8')") } else { text }
    }
}

/// The `n` of a payload, also after a module has rewritten it.
pub fn number(payload: &[u8]) -> u64 {
    let after_key = payload.windows(4).position(|window| window == br#""n":"#).expect("a payload has its number") + 4;
    let digits = &payload[after_key..].trim_ascii_start()[..10];
    digits.iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0')) - NUMBER_BASE
}
