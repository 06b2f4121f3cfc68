import java.sql.DriverManager;
import java.sql.SQLException;

/** Places an order through JDBC. The argument is a JDBC URL. */
final class Jdbc {
    public static void main(String[] arguments) throws SQLException {
        try (var connection = DriverManager.getConnection(arguments[0])) {
            connection.setAutoCommit(false);
            try (var insert = connection.prepareStatement("INSERT INTO orders (id) VALUES (?)");
                 var emit = connection.prepareStatement("SELECT outbox.emit('Order', ?, 'OrderPlaced', ?, ?)")) {
                insert.setLong(1, 42);
                insert.executeUpdate();
                emit.setLong(1, 42);
                emit.setString(2, "{\"total\": 60000}");
                emit.setString(3, "{\"tenant\": \"a\"}");
                emit.execute();
            }
            connection.commit();
        }
    }
}
