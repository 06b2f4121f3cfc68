import jakarta.persistence.Entity;
import jakarta.persistence.Id;
import jakarta.persistence.PersistenceConfiguration;
import jakarta.persistence.Table;

/** Places an order through Hibernate, and writes to an adopted outbox table. The argument is a JDBC URL. */
final class Hibernate {
    @Entity
    @Table(name = "orders")
    static class Order {
        @Id long id = 42;
    }

    @Entity
    @Table(name = "outboxevent")
    static class OutboxEvent {
        @Id String id = "from-hibernate";
        String aggregatetype = "Invoice";
        String aggregateid = "7";
        String type = "Sent";
        String payload = "{}";
    }

    public static void main(String[] arguments) {
        var configuration = new PersistenceConfiguration("shop")
            .managedClass(Order.class)
            .managedClass(OutboxEvent.class)
            .property(PersistenceConfiguration.JDBC_URL, arguments[0]);
        var order = new Order();
        try (var factory = configuration.createEntityManagerFactory()) {
            factory.runInTransaction(entityManager -> {
                entityManager.persist(order);
                entityManager.createNativeQuery("SELECT outbox.emit('Order', :id, 'OrderPlaced', :payload, :headers)")
                    .setParameter("id", order.id)
                    .setParameter("payload", "{\"total\": 60000}")
                    .setParameter("headers", "{\"tenant\": \"a\"}")
                    .getSingleResult();
            });
            factory.runInTransaction(entityManager -> entityManager.persist(new OutboxEvent()));
        }
    }
}
