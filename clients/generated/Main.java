// Gets a gradient and some advantages through the generated Java client, and prints them as JSON.
import java.util.List;
import java.util.Map;
import org.openapitools.client.ApiClient;
import org.openapitools.client.api.GradmillApi;
import org.openapitools.client.model.*;

public class Main {
    static FlatTensor tensor(List<Long> shape, Double... data) {
        return new FlatTensor().shape(shape).data(List.of(data));
    }

    public static void main(String[] arguments) throws Exception {
        var client = new ApiClient();
        client.updateBaseUri(System.getenv("GRADMILL_URL"));
        var key = System.getenv("GRADMILL_API_KEY");
        if (key != null) client.setRequestInterceptor(call -> call.header("Authorization", "Bearer " + key));
        var api = new GradmillApi(client);

        var estimate = new EstimateRequest()
            .logits(tensor(List.of(3L), 0.0, 1.0, 0.5))
            .distribution(new Distribution().name(Distribution.NameEnum.CATEGORICAL))
            .reward(new Reward().table(tensor(List.of(3L), 1.0, 2.0, 3.0)))
            .seed((1L << 53) - 1);
        var exact = api.estimate(estimate);

        // The same as a job. Its result is flat because its request was.
        var job = api.submitJob(estimate, null);
        var result = api.getJob(job.getId(), 30.0, null).getResult();

        // The same with rewards computed here, and told one row at a time.
        var ask = api.ask(new AskRequest().logits(estimate.getLogits()).reward(new RewardTraits().deterministic(true)));
        List<Double> actions = ask.getSamples().getData();
        TellReply told = null;
        for (int row = 0; row < actions.size(); row++) {
            var reward = new FlatTensorWithNulls().shape(List.of(1L)).data(List.of(actions.get(row) + 1));
            told = api.tell(new TellRequest().id(ask.getId()).rows(tensor(List.of(1L), (double) row)).rewards(reward));
        }

        var row = List.of(1L, 4L);
        var gae = new Baseline().name(Baseline.NameEnum.GAE).lambda(0.5)
            .values(tensor(row, 2.0, 3.0, 1.0, 2.0))
            .nextValues(tensor(row, 3.0, 6.0, 2.0, 4.0));
        var rollouts = api.rollouts(new RolloutsRequest()
            .rewards(tensor(row, 1.0, 1.0, 1.0, 1.0))
            .truncated(new FlatMask().shape(row).data(List.of(false, true, false, false)))
            .gamma(0.5)
            .baseline(gae));

        System.out.println(client.getObjectMapper().writeValueAsString(Map.of(
            "gradients", List.of(exact.getGradient().getData(), result.getGradient().getData(), told.getGradient().getData()),
            "seed", exact.getSeed(),
            "advantages", rollouts.getAdvantages().getData())));
    }
}
